"""One attempt at a job, and its folder: there is a result file however the attempt ends."""

import logging
import os
import shutil
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from gpubench_ops.errors import BadEnvironment, InputError, JobFailed, TemporaryError
from gpubench_ops.filelock import lock, try_lock
from gpubench_ops.home import write_atomically
from gpubench_ops.host.privacy.mask import Mask, mask_of_variables
from gpubench_ops.records import Fingerprint, Job, Measurement, Result, Run, Status, new_id, utc_now
from gpubench_ops.records.earlier_releases import from_file
from gpubench_ops.records.job import HOST_COMMANDS
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.concealing import Concealer, mask_file
from gpubench_ops.runner.normalising import normalised

log = logging.getLogger(__name__)

RESULT_FILE = "result.json"
_JOB_FILE = "job.json"
# Held while the job runs, so that its result can be written even if the disk fills meanwhile.
_RESERVE_FILE = ".reserve"
_RESERVE_BYTES = 4 * 2**20


def without_secrets(job: Job) -> Job:
    """The job as it is stored and shown."""
    return Job.model_validate(Concealer(job.model_dump()).job())


def mask_of(job: Job) -> Mask:
    """Returns what takes the job's secrets, and those that gpubench inherited, out of a program's output."""
    inherited = mask_of_variables(os.environ, job.environment.place.shown, inherited=True)
    return Concealer(job.model_dump()).mask() | inherited


def concealed(result: Result, folder: Path | None = None) -> Result:
    """Returns the result as it is stored and shown, and takes its secrets out of the logs in its folder."""
    document, mask = result.model_dump(), mask_of(result.job)
    for path in folder.glob("*.log") if folder else ():
        # A server that a host's command left running goes on writing to its log.
        mask_file(path, mask, always=result.job.task in HOST_COMMANDS)
    return Result.model_validate(Concealer(document["job"]).result(document, mask))


class Attempt:
    result: Result

    def __init__(self, job: Job, folder: Path) -> None:
        self.job = job
        self.folder = folder
        self.bench: Bench | None = None
        self.other_runs: Sequence[Run] = ()
        self.fingerprint = Fingerprint(build=job.revision.commit if job.revision else None)
        self.started_at = utc_now()

    def start_clock(self) -> None:
        """Waiting and building are not part of a job's duration."""
        self.started_at = utc_now()

    def finish(self, ending: JobFailed | None) -> None:
        bench = self.bench
        runs = [*(bench.runs if bench else ()), *self.other_runs]
        measurements = list(map(normalised, bench.measurements)) if bench else []
        status, reason = (
            (ending.status, ending.reason) if ending else (Status.NO_RESULT, "nothing was recorded")
        )
        recorded = {measurement.point for measurement in bench.measurements} if bench else set()
        failed_runs = [index for index, run in enumerate(runs) if run.status is status][-1:]
        measurements += [
            p.failed(status, reason, runs=failed_runs) for p in self.job.points if p not in recorded
        ]
        measurements += bench.memory_by_gpu() if bench else []
        failure = _first_failure(measurements)
        if failure and (ending is None or ending.status is Status.DEFERRED):
            status, reason = failure.status, f"{failure.point.label}: {failure.reason}"
        result = Result(
            id=self.folder.name,
            job=self.job,
            status=status if ending or failure else Status.OK,
            detail=reason if ending or failure else None,
            started_at=self.started_at,
            finished_at=utc_now(),
            fingerprint=bench.fingerprint if bench else self.fingerprint,
            measurements=tuple(measurements),
            runs=tuple(runs),
            facts=bench.facts if bench else {},
        )
        (self.folder / _RESERVE_FILE).unlink(missing_ok=True)
        self.result = concealed(result, self.folder)
        write_atomically(self.folder / RESULT_FILE, self.result.model_dump_json(indent=1))
        (self.folder / _JOB_FILE).unlink(missing_ok=True)


def _reserve_room(folder: Path) -> None:
    try:
        with (folder / _RESERVE_FILE).open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)
    except OSError as error:
        shutil.rmtree(folder)
        raise TemporaryError(f"{folder.parent} cannot take a result: {error.strerror}") from None


def _first_failure(measurements: Sequence[Measurement]) -> Measurement | None:
    return next((measurement for measurement in measurements if measurement.is_failure), None)


@contextmanager
def attempt(job: Job, results: Path) -> Iterator[Attempt]:
    """A failure inside the block becomes the result. Only an interruption is raised on."""
    this = Attempt(job, results / new_id())
    this.folder.mkdir(parents=True)
    with lock(this.folder):
        if job.task not in HOST_COMMANDS:  # `after` must run even on a disk that is nearly full
            _reserve_room(this.folder)
        # Whole, since after a kill only this can tell which secrets to take out of the logs.
        write_atomically(this.folder / _JOB_FILE, job.model_dump_json(), mode=0o600)
        try:
            yield this
        except JobFailed as failure:
            this.finish(failure)
        except (InputError, OSError, ValidationError) as error:
            this.finish(BadEnvironment(str(error)))
        except Exception as error:
            trace = mask_of(job)(traceback.format_exc())
            log.error("A fault in gpubench itself ended %s\n%s", job.label, trace)
            this.finish(JobFailed(Status.CRASHED, f"a fault in gpubench itself: {error!r}"))
        except BaseException as interruption:
            this.finish(JobFailed(Status.CANCELLED, f"interrupted by {type(interruption).__name__}"))
            raise
        else:
            this.finish(None)


def close_if_abandoned(folder: Path) -> bool:
    """Gives an attempt whose process was killed its result. False while the attempt goes on."""
    job_file = folder / _JOB_FILE
    if not job_file.exists():
        return (folder / RESULT_FILE).exists()
    with try_lock(folder) as abandoned:
        if abandoned and not (folder / RESULT_FILE).exists():
            this = Attempt(from_file(Job, job_file.read_bytes()), folder)
            this.started_at = datetime.fromtimestamp(job_file.stat().st_mtime, UTC)
            logs = sorted(folder.glob("*.log"))
            this.other_runs = [Run(label=path.stem, status=Status.CANCELLED, log=path.name) for path in logs]
            this.finish(JobFailed(Status.CANCELLED, "gpubench was killed while it measured"))
        elif abandoned:
            job_file.unlink(missing_ok=True)
        return abandoned
