"""Results go to disk first, and from there through the gate into the warehouse. An outage loses none."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import ValidationError

from gpubench_ops.errors import TemporaryError
from gpubench_ops.filelock import lock
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.quality import gate
from gpubench_ops.records import Job, Record, Result, new_id
from gpubench_ops.suites.attempt import RESULT_FILE, close_if_abandoned, without_secrets
from gpubench_ops.warehouse import Warehouse, WarehouseUnavailable
from gpubench_ops.warehouse.loading import load_plan, load_results, logs_in
from gpubench_ops.warehouse.results import read_result
from gpubench_ops.workflow.follow_ups import all_follow_ups

log = logging.getLogger(__name__)

_BATCH = 200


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
    with lock(state_folder() / ".spool.lock"):
        for path in spool_folder().glob("*.plan"):
            plan = _SpooledPlan.model_validate_json(path.read_bytes())
            with warehouse.writing() as session:
                load_plan(session, plan.jobs, plan.deferred)
            path.unlink()


def load_spool(warehouse: Warehouse) -> list[Result]:
    """Loads whatever waits, and moves each folder to `results/`. Returns the results that it moved."""
    load_plans(warehouse)
    loaded: list[Result] = []
    problems: list[str] = []
    with lock(state_folder() / ".spool.lock"):
        waiting = _waiting(problems)
        for start in range(0, len(waiting), _BATCH):
            batch = dict(waiting[start : start + _BATCH])
            folders = {result.id: folder for folder, result in batch.items()}
            results = list(batch.values())
            held_back = gate.quarantine(results)
            with warehouse.writing() as session:
                load_results(session, results, held_back, lambda r, at=folders: logs_in(at[r.id], r))  # type: ignore[misc]
            loaded += [
                result for folder, result in batch.items() if _follow_up(warehouse, result, folder, problems)
            ]
    if problems:
        raise SpoolStuck("\n".join(problems))
    return loaded


def _waiting(problems: list[str]) -> list[tuple[Path, Result]]:
    found = []
    for folder in spool_folder().iterdir():
        if not folder.is_dir() or not close_if_abandoned(folder):
            continue
        try:
            found.append((folder, Result.model_validate_json((folder / RESULT_FILE).read_bytes())))
        except ValidationError as error:
            aside = state_folder("unreadable") / folder.name
            folder.rename(aside)
            problems.append(f"{aside / RESULT_FILE} is no result file: {error.errors()[0]['msg']}")
    return sorted(found, key=lambda entry: entry[1].started_at)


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
    folder.rename(state_folder("results") / folder.name)
    return True
