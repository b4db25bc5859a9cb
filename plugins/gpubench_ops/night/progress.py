"""Says how far a run has come: a count, the time left, and what each job gave."""

import logging
import threading
import time
from collections.abc import Sequence

from gpubench_ops.night.rotation import BookedTime
from gpubench_ops.night.running import final_results
from gpubench_ops.records import Job, Result, Status
from gpubench_ops.reports.markdown import number

log = logging.getLogger(__name__)

_VALUES_SHOWN = 3


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def outcome_line(result: Result) -> str:
    values = [m for m in result.measurements if m.value is not None and m.watched]
    firsts = list({m.test: m for m in reversed(values)}.values())[::-1][:_VALUES_SHOWN]
    said = "; ".join(f"{m.test} {number(m.value or 0)} {m.unit}".rstrip() for m in firsts)
    status = "over budget" if any(m.misses_a_budget for m in result.measurements) else result.status.value
    return ": ".join(filter(None, [status, said]))


class Progress:
    """Of a list of jobs, which may run side by side. Those before `start` were run by other processes."""

    def __init__(self, jobs: Sequence[Job], start: int = 0) -> None:
        self._count, self._begun, self._left = len(jobs), start, {job.id: job for job in jobs[start:]}
        self._lock = threading.Lock()
        self._started: dict[str, float] = {}
        self._took_s: list[float] = []

    def begin(self, job: Job) -> None:
        with self._lock:
            self._begun += 1
            self._started[job.id] = time.monotonic()
            # A run by hand has no expectations, so it goes by its own jobs so far.
            usual_s = sum(self._took_s) / len(self._took_s) if self._took_s else None
            left = [one.replace(expected_s=one.expected_s or usual_s) for one in self._left.values()]
            eta = f", about {_duration(BookedTime.of(left).seconds)} left" * all(
                one.expected_s for one in left
            )
            log.info("[%d/%d%s] %s", self._begun, self._count, eta, job.label)

    def end(self, job: Job, results: Sequence[Result]) -> None:
        with self._lock:
            self._left.pop(job.id, None)
            took_s = time.monotonic() - self._started.pop(job.id)
            self._took_s += [took_s] * bool(job.suite)  # a build says nothing of the jobs
            whose = f"{job.label}: " * bool(self._started)
        for result in final_results([result for result in results if result.job.id == job.id]):
            if result.status is Status.OK:  # anything else has been said
                log.info("  %s%s (%s)", whose, outcome_line(result), _duration(took_s))
