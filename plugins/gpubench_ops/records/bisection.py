"""A search for the commit at fault, as it is shown."""

from typing import Literal

from gpubench_ops.records.base import Record
from gpubench_ops.records.change import Method, Outcome


class BisectionStep(Record):
    """One commit, measured against another."""

    commit: str
    against: str
    subject: str | None = None
    pairs: tuple[tuple[float, float], ...] = ()  # 0 for a side that gave no value
    method: Method = "processes"
    verdict: Literal["good", "bad", "skip"] | None = None
    outcome: Outcome | None = None
    change_pct: float | None = None
    low_pct: float | None = None
    high_pct: float | None = None
    reason: str | None = None


class Bisection(Record):
    case: str  # what is measured, in words
    good: str
    bad: str
    commits: int | None = None  # that could be at fault, at the start
    steps: tuple[BisectionStep, ...] = ()
    proof: BisectionStep | None = None  # the culprit against its parent
    narrowed: tuple[str, str] | None = None  # the last good and the first bad commit so far
    conclusion: str | None = None  # why it ended without a culprit

    @property
    def culprit(self) -> BisectionStep | None:
        return self.proof if self.proof and self.proof.verdict == "bad" else None

    @property
    def done(self) -> bool:
        return bool(self.culprit or self.conclusion)
