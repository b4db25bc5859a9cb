"""Finds the stretches in which a series fails, always or on most runs."""

import math
from dataclasses import dataclass, replace

from gpubench_ops.analysis.verdict.evidence import Evidence
from gpubench_ops.analysis.verdict.failure_search import CHANCE, PROBE, PROOF, Symptom
from gpubench_ops.analysis.verdict.trials import BY_CHANCE
from gpubench_ops.records import Status
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import Night

# Page's CUSUM between crashes by chance and one in two.
ONE_CRASH, _ONE_RUN = math.log(0.5 / CHANCE), math.log(0.5 / (1 - CHANCE))
_CALLED = 3 * ONE_CRASH - 1e-9


@dataclass
class FailingStretch:
    first: int  # among the series' processes
    status: Status
    failures: int = 0
    runs: int = 0
    streak: int = 0  # of good runs, at the end
    since_a_change: int = 0  # those of them that had another build or machine than its latest failure
    over: int | None = None
    fingerprint_id: str = ""  # of its latest failure

    @property
    def symptom(self) -> Symptom:
        """Its rate errs low, so that a few lucky runs do not end it."""
        return Symptom(self.status, self.failures / (self.runs - self.streak + 2))

    @property
    def spares_some(self) -> bool:
        """Good runs after its latest failure do not count, since it may be over."""
        return self.failures < self.runs - self.streak

    @property
    def lucky(self) -> Symptom:
        """If it spares some runs, it may have been unlucky so far."""
        return replace(self.symptom, rate=min(self.symptom.rate, 0.5)) if self.spares_some else self.symptom

    def is_ruled_out_by(self, good_runs: int, bound: float) -> bool:
        bound = bound if self.status in BY_CHANCE else PROBE
        return self.lucky.mark([Observation(1.0)] * good_runs, bound) == "good"

    def count(self, index: int, process: Night) -> None:
        if (failure := failure_of(process)) and self.symptom.is_shown_by(failure):
            self.fingerprint_id = process.fingerprint_id
            self.failures, self.runs, self.streak = self.failures + 1, self.runs + 1, 0
            self.since_a_change = 0
        elif not failure or self.status is Status.BUILD_FAILED:
            self.runs, self.streak = self.runs + 1, self.streak + 1
            self.since_a_change += process.fingerprint_id != self.fingerprint_id
            # With nothing changed since it last failed, a run of luck is likelier than a fix.
            proofs = (self.since_a_change, PROOF), (self.streak, PROOF + PROBE)
            self.over = index if any(self.is_ruled_out_by(*proof) for proof in proofs) else None


def failure_of(process: Night) -> Status | None:
    return Status(process.status) if process.failed else None


def find_stretches(evidence: Evidence) -> tuple[list[FailingStretch], FailingStretch | None, float]:
    """Returns the stretches, and one that may still be chance with its score."""
    stretches, doubtful, score = list[FailingStretch](), None, 0.0
    processes = evidence.processes
    for index, failure in enumerate(map(failure_of, processes)):
        standing = [stretch for stretch in stretches if stretch.over is None]
        if failure and not any(stretch.symptom.is_shown_by(failure) for stretch in standing):
            if failure in BY_CHANCE:
                doubtful = doubtful or FailingStretch(index, failure)
            else:
                stretches.append(FailingStretch(index, failure))
                standing.append(stretches[-1])
        for stretch in filter(None, [*standing, doubtful]):
            stretch.count(index, processes[index])
        if doubtful:
            score += ONE_CRASH if failure in BY_CHANCE else 0 if failure else _ONE_RUN
            stretches += [doubtful] * (score >= _CALLED)
            # Two slow processes of one mode are no chance, so a few fast ones after them do not put off its start.
            has_begun = evidence.fails_at_any_rate and doubtful.failures > 1 and doubtful.over is None
            is_open = (score > 0 or has_begun) and score < _CALLED
            doubtful, score = (doubtful, max(score, 0)) if is_open else (None, 0.0)
    return stretches, doubtful, score
