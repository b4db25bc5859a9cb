"""Results go to disk first, and from there through the gate into the warehouse. An outage loses none."""

import logging
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from pydantic import ValidationError
from sqlalchemy.exc import DataError, StatementError

from gpubench_ops.errors import TemporaryError
from gpubench_ops.filelock import lock, try_lock
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.quality import gate
from gpubench_ops.records import Job, Record, Result, new_id
from gpubench_ops.reports.follow_ups import all_follow_ups
from gpubench_ops.runner.attempt import RESULT_FILE, close_if_abandoned, without_secrets
from gpubench_ops.warehouse import Warehouse, WarehouseUnavailable
from gpubench_ops.warehouse.loading import load_plan, load_results, logs_in
from gpubench_ops.warehouse.results import read_result

log = logging.getLogger(__name__)

_BATCH = 200
_NAMED_WITHIN_S = 3600

Entry = tuple[Path, Result]


class SpoolStuck(TemporaryError):
    """Some results stay in the spool, though the rest are loaded."""


class _SpooledPlan(Record):
    jobs: tuple[Job, ...]
    deferred: dict[str, str]


def spool_folder() -> Path:
    return state_folder("spool")


def spool_plan(jobs: Sequence[Job], deferred: Mapping[str, str]) -> None:
    plan = _SpooledPlan(jobs=tuple(map(without_secrets, jobs)), deferred=dict(deferred))
    write_atomically(spool_folder() / f"{new_id()}.plan", plan.model_dump_json())


def load_plans(warehouse: Warehouse) -> None:
    with _one_loader():
        for problem in _load_plans(warehouse):
            log.warning("%s", problem)


def load_spool(warehouse: Warehouse) -> list[Result]:
    """Loads whatever waits, and moves each folder to `results/`. Returns the results that it moved.

    A folder moves only after its rows are committed, and loading it again changes nothing. So this may be killed
    at any moment.
    """
    loaded: list[Result] = []
    with _one_loader():
        problems = _load_plans(warehouse)
        waiting = _waiting(problems)
        for start in range(0, len(waiting), _BATCH):
            stored = _store(warehouse, waiting[start : start + _BATCH], problems)
            loaded += [result for folder, result in stored if _follow_up(warehouse, result, folder, problems)]
    if problems:
        raise SpoolStuck("\n".join(problems))
    return loaded


def _one_loader() -> AbstractContextManager[None]:
    return lock(state_folder() / ".spool.lock")


def _load_plans(warehouse: Warehouse) -> list[str]:
    problems = []
    for path in spool_folder().glob("*.plan"):
        try:
            plan = _SpooledPlan.model_validate_json(path.read_bytes())
        except ValidationError as error:
            problems.append(_set_aside(path, f"is no plan: {error.errors()[0]['msg']}"))
            continue
        with warehouse.writing() as session:
            load_plan(session, plan.jobs, plan.deferred)
        path.unlink()
    return problems


def _set_aside(path: Path, why: str) -> str:
    """For what no later try could load, so that it turns only one run red."""
    aside = state_folder("unreadable") / path.name
    if aside.exists():
        aside = aside.with_name(f"{path.name}.{new_id()}")
    path.rename(aside)
    return f"{aside} {why}"


def _waiting(problems: list[str]) -> list[Entry]:
    found = []
    for folder in filter(Path.is_dir, list(spool_folder().iterdir())):
        try:
            if close_if_abandoned(folder):
                found.append((folder, Result.model_validate_json((folder / RESULT_FILE).read_bytes())))
            else:
                _remove_if_never_started(folder)
        except ValidationError as error:
            problems.append(_set_aside(folder, f"holds no result file: {error.errors()[0]['msg']}"))
        except OSError as error:
            problems.append(f"{folder} waits: {error.strerror}")
    return sorted(found, key=lambda entry: entry[1].started_at)


def _remove_if_never_started(folder: Path) -> None:
    """An attempt that was killed, or found the disk full, before it had named its job."""
    if time.time() - folder.stat().st_mtime > _NAMED_WITHIN_S:
        with try_lock(folder) as abandoned:
            if abandoned and all(path.name.startswith(".") for path in folder.iterdir()):
                shutil.rmtree(folder)


def _store(warehouse: Warehouse, batch: Sequence[Entry], problems: list[str]) -> list[Entry]:
    """Returns the entries that are in the warehouse now."""
    folders = {result.id: folder for folder, result in batch}
    results = [result for _, result in batch]
    try:
        held_back = gate.quarantine(results)
        with warehouse.writing() as session:
            load_results(session, results, held_back, lambda result: logs_in(folders[result.id], result))
    except (StatementError, OSError, OverflowError, UnicodeError) as error:
        if len(batch) > 1:  # one result that cannot be stored must not hold up the others
            return [stored for entry in batch for stored in _store(warehouse, [entry], problems)]
        folder, why = batch[0][0], f"cannot be loaded: {getattr(error, 'orig', error)}"
        is_its_own_fault = isinstance(error, DataError | OverflowError | UnicodeError)
        problems.append(_set_aside(folder, why) if is_its_own_fault else f"{folder} {why}")
        return []
    return list(batch)


def _follow_up(warehouse: Warehouse, result: Result, folder: Path, problems: list[str]) -> bool:
    follow_up = all_follow_ups().get(result.job.suite)
    try:
        if follow_up and follow_up.step:
            with warehouse.reading() as session:
                stored = read_result(session, result.id)
            assert stored
            follow_up.step(warehouse, stored, folder)
    except WarehouseUnavailable:
        raise
    except Exception as error:  # one suite's fault must not hold up the others' results
        log.exception("The step after %s failed", result.job.label)
        problems.append(f"{folder} is loaded, but the step after it failed and will be tried again: {error}")
        return False
    kept = state_folder("results") / folder.name
    if kept.exists():  # somebody copied it back into the spool
        shutil.rmtree(kept)
    folder.rename(kept)
    return True
