"""Pools the processes that a job ran one by one, between its control's, into the result that stands for the night."""

from contextlib import suppress
from pathlib import Path

from gpubench_ops.home import write_atomically
from gpubench_ops.records import Job, Measurement, Point, Result, Run, Status, new_id, utc_now
from gpubench_ops.runner.attempt import RESULT_FILE, without_secrets
from gpubench_ops.runner.spread import spread_marks


class Pool:
    """Each process has a result of its own, so nothing is lost if the pooled one is never written."""

    def __init__(self, job: Job, results: Path) -> None:
        self.id = new_id()
        self._job, self._results = job, results
        self._parts: list[Result] = []
        self._runs: list[Run] = []
        self._logs: dict[str, bytes] = {}
        self._measurements: dict[Point, list[Measurement]] = {}

    def add(self, part: Result) -> None:
        self._parts.append(part)
        for one in part.measurements:
            moved = one.replace(runs=[index + len(self._runs) for index in one.runs])
            self._measurements.setdefault(one.point, []).append(moved)
        for run in part.runs:
            name = None
            with suppress(OSError):  # another process may have loaded it already
                if run.log:
                    self._logs[f"{len(self._parts)}-{run.log}"] = (
                        self._results / part.id / run.log
                    ).read_bytes()
                    name = f"{len(self._parts)}-{run.log}"
            self._runs.append(run.replace(log=name))

    def write(self) -> Result | None:
        """Writes the pooled result, if there is more than one process to pool."""
        if len(self._parts) < 2:
            return None
        measurements = [one for point, own in self._measurements.items() for one in _pooled(point, own)]
        failure = next((one for one in measurements if one.is_failure), None)
        first, now = self._parts[0], utc_now()
        assert first.job.position
        result = first.replace(
            id=self.id,
            job=without_secrets(
                self._job.replace(control=None, position=first.job.position.replace(pair=None))
            ),
            status=failure.status if failure else Status.OK,
            detail=failure and f"{failure.point.label}: {failure.reason}",
            started_at=now,
            finished_at=now,
            fingerprint=max((part.fingerprint for part in self._parts), key=lambda known: len(known.flat())),
            measurements=measurements,
            runs=self._runs,
            facts={name: value for part in self._parts[::-1] for name, value in part.facts.items()},
        )
        folder = self._results / self.id
        folder.mkdir()
        for name, text in self._logs.items():
            (folder / name).write_bytes(text)
        write_atomically(folder / RESULT_FILE, result.model_dump_json(indent=1))
        return result


def _pooled(point: Point, measurements: list[Measurement]) -> list[Measurement]:
    """Returns the point's value over all its processes, or else how its last process ended."""
    valued = [one for one in measurements if one.value is not None]
    if len(valued) < 2:
        return valued or measurements[-1:]
    samples = [process for one in valued for process in one.samples]
    marks = dict.fromkeys([*(mark for one in valued for mark in one.marks), *spread_marks(samples)])
    return [point.measured(samples, marks=marks, runs=[run for one in valued for run in one.runs])]
