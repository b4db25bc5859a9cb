"""Results go to disk first, and from there through the gate into the warehouse. An outage loses none."""

import json
import logging
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError
from sqlalchemy.exc import DataError

from gpubench_ops.discovery import suite_module
from gpubench_ops.errors import InputError
from gpubench_ops.filelock import lock, try_lock
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.quality import gate
from gpubench_ops.records import Job, Record, Result, new_id
from gpubench_ops.records.earlier_releases import from_file
from gpubench_ops.runner.attempt import RESULT_FILE, close_if_abandoned, concealed, without_secrets
from gpubench_ops.warehouse import Warehouse, WarehouseUnavailable
from gpubench_ops.warehouse.loading import load_plan, load_results, logs_in
from gpubench_ops.warehouse.results import read_result

log = logging.getLogger(__name__)

_BATCH = 200  # results in one transaction; a round number, not tuned
_NAMED_WITHIN_S = 3600  # an attempt names its job at once, so an hour is ample
# No later try could load an entry that raises one of these.
_UNREADABLE = (ValidationError, DataError, OverflowError, UnicodeError)

Entry = tuple[Path, Result]


class _SpooledPlan(Record):
    jobs: tuple[Job, ...]
    deferred: dict[str, str]


def spool_folder() -> Path:
    return state_folder("spool")


def spool_plan(jobs: Sequence[Job], deferred: Mapping[str, str]) -> None:
    plan = _SpooledPlan(jobs=tuple(map(without_secrets, jobs)), deferred=dict(deferred))
    write_atomically(spool_folder() / f"{new_id()}.plan", plan.model_dump_json())


def load_spool(warehouse: Warehouse) -> list[Result]:
    """Loads the plans and results that wait, moves each result's folder to `results/`, and returns those.

    An entry that fails holds up no other, and is not raised: it is logged, and `spool_problems` lists it.
    A folder moves only after its rows are committed, and loading it again changes nothing, so this may be
    killed at any moment.
    """
    loaded: list[Result] = []
    with lock(state_folder() / ".spool.lock"):
        problems = _Problems()
        try:
            _load_plans(warehouse, problems)
            waiting = _waiting(problems)
            for start in range(0, len(waiting), _BATCH):
                for folder, result in _store(warehouse, waiting[start : start + _BATCH], problems):
                    with problems.noted(folder, "is loaded, but the step after it failed", unreadable=()):
                        _follow_up(warehouse, result, folder)
                        loaded.append(result)
        finally:
            problems.save()
    for problem in spool_problems():
        log.warning("%s", problem)
    return loaded


def spool_problems() -> list[str]:
    """Returns a line for each plan or result that this machine could not load, until it loads or is deleted."""
    return [f"{state_folder() / name} {why}" for name, why in _read_notes().items()]


def _notes_path() -> Path:
    return state_folder() / "spool-problems.json"


def _read_notes() -> dict[str, str]:
    """Returns what is wrong with each entry that is still there, by its path in the state folder."""
    with suppress(OSError, ValueError):
        notes = json.loads(_notes_path().read_bytes())
        return {name: why for name, why in notes.items() if os.path.lexists(state_folder() / name)}
    return {}


class _Problems:
    """Keeps one entry's failure from the others, and remembers it for whichever process reports next."""

    def __init__(self) -> None:
        self._notes = _read_notes()

    @contextmanager
    def noted(
        self, entry: Path, what: str, unreadable: tuple[type[Exception], ...] = _UNREADABLE
    ) -> Iterator[None]:
        """Notes an error in the block. The entry is tried again next time, or set aside if it is unreadable."""
        try:
            yield
        except WarehouseUnavailable:
            raise
        except Exception as error:
            if isinstance(error, unreadable):
                with suppress(OSError):
                    entry = _set_aside(entry)
            name = f"{entry.parent.name}/{entry.name}"
            if name not in self._notes and not isinstance(error, (*unreadable, OSError)):
                log.exception("A fault in gpubench itself held up %s", entry)
            cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else None
            self._notes[name] = f"{what}: {cause or getattr(error, 'orig', error)}"

    def save(self) -> None:
        try:
            if self._notes:
                write_atomically(_notes_path(), json.dumps(self._notes))
            else:
                _notes_path().unlink(missing_ok=True)
        except OSError as error:
            log.error("The spool's problems cannot be noted (%s): %s", error.strerror, self._notes)


def _set_aside(entry: Path) -> Path:
    aside = state_folder("unreadable") / entry.name
    return entry.rename(aside.with_name(f"{entry.name}.{new_id()}") if aside.exists() else aside)


def _load_plans(warehouse: Warehouse, problems: _Problems) -> None:
    for path in list(spool_folder().glob("*.plan")):
        with problems.noted(path, "cannot be loaded as a plan"):
            plan = from_file(_SpooledPlan, path.read_bytes())
            with warehouse.writing() as session:
                load_plan(session, list(map(without_secrets, plan.jobs)), plan.deferred)
            path.unlink()


def _waiting(problems: _Problems) -> list[Entry]:
    found = []
    for folder in filter(os.path.isdir, list(spool_folder().iterdir())):
        with problems.noted(folder, "cannot be read as a result"):
            if close_if_abandoned(folder):
                found.append((folder, _read_concealed(folder)))
            else:
                _remove_if_never_started(folder)
    return sorted(found, key=lambda entry: entry[1].started_at)


def _read_concealed(folder: Path) -> Result:
    """An earlier release may have left it here, with its secrets."""
    written = from_file(Result, (folder / RESULT_FILE).read_bytes())
    result = concealed(written, folder)
    if result != written:
        write_atomically(folder / RESULT_FILE, result.model_dump_json(indent=1))
    return result


def _remove_if_never_started(folder: Path) -> None:
    """An attempt that was killed, or found the disk full, before it had named its job."""
    if time.time() - folder.stat().st_mtime > _NAMED_WITHIN_S:
        with try_lock(folder) as abandoned:
            if abandoned and all(path.name.startswith(".") for path in folder.iterdir()):
                shutil.rmtree(folder)


def _store(warehouse: Warehouse, batch: Sequence[Entry], problems: _Problems) -> Sequence[Entry]:
    """Stores the batch, or else its results one by one, and returns those that are in the warehouse now."""
    try:
        _store_together(warehouse, batch)
        return batch
    except WarehouseUnavailable:
        raise
    except Exception as error:
        if isinstance(error, InputError):
            gate.try_suites()  # raises if an edited expectation is at fault, and not a result
    stored = []
    for folder, result in batch:
        with problems.noted(folder, "cannot be loaded"):
            _store_together(warehouse, [(folder, result)])
            stored.append((folder, result))
    return stored


def _store_together(warehouse: Warehouse, batch: Sequence[Entry]) -> None:
    folders = {result.id: folder for folder, result in batch}
    results = [result for _, result in batch]
    quarantined = gate.quarantine(results)
    with warehouse.writing() as session:
        load_results(session, results, quarantined, lambda result: logs_in(folders[result.id], result))


def _follow_up(warehouse: Warehouse, result: Result, folder: Path) -> None:
    """Runs the suite's step after loading, and then moves the folder out of the spool."""
    if storing := suite_module(result.job.suite, "storing"):
        with warehouse.reading() as session:
            stored = read_result(session, result.id)
        assert stored
        storing.store(warehouse, stored, folder)
    kept = state_folder("results") / folder.name
    if kept.exists():  # somebody copied it back into the spool
        shutil.rmtree(kept)
    folder.rename(kept)
