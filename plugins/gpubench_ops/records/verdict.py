"""New against old: what a backfill, or a comparison in pairs, found."""

from collections import Counter
from datetime import date
from typing import Literal

from pydantic import AwareDatetime, Field

from gpubench_ops.records.base import Record, utc_now
from gpubench_ops.records.status import Status

Outcome = Literal["worse", "better", "same", "undecided"]
OUTCOMES: tuple[Outcome, ...] = ("worse", "better", "same", "undecided")
MAX_PAIRS = 20  # by default, a test that so many adjacent pairs have not decided is undecided


class Side(Record):
    environment: str
    driver: str | None = None

    @property
    def label(self) -> str:
        return f"{self.environment} ({self.driver})" if self.driver else self.environment


class Change(Record):
    """One model, test and metric. The interval is None where the values cannot bound the change."""

    suite: str
    model: str
    test: str
    metric: str
    unit: str
    old: float
    new: float
    outcome: Outcome
    change_pct: float
    low_pct: float | None
    high_pct: float | None
    confidence: float
    pairs: int
    night_noise_pct: float | None = None  # None for adjacent pairs, which share their night


class Failure(Record):
    suite: str
    model: str
    test: str
    status: Status
    reason: str | None = None
    builds: tuple[str, ...] = ()


class Comparison(Record):
    host: str
    old: Side
    new: Side
    changed: dict[str, tuple[str, str]] = {}  # each fingerprint field that differs, old and new
    changes: tuple[Change, ...] = ()
    new_failures: tuple[Failure, ...] = ()
    mended_failures: tuple[Failure, ...] = ()
    no_partner: dict[date, tuple[str, ...]] = {}  # the cases that have no old result, by date
    notes: tuple[str, ...] = ()
    result_ids: tuple[str, ...] = ()

    @property
    def is_worse(self) -> bool:
        return bool(self.new_failures) or any(change.outcome == "worse" for change in self.changes)

    @property
    def tally(self) -> str:
        counts = Counter(change.outcome for change in self.changes)
        parts = [f"{counts[outcome]} {outcome}" for outcome in OUTCOMES if counts[outcome]]
        failures = [f"{len(self.new_failures)} newly failing"] if self.new_failures else []
        return ", ".join(failures + parts) or "nothing to pair"

    @property
    def headline(self) -> str:
        return f"{self.host}: {self.new.label} against {self.old.label}: {self.tally}"


class Verdict(Record):
    format: Literal[1] = 1
    id: str
    kind: Literal["backfill", "pairs"]
    made_at: AwareDatetime = Field(default_factory=utc_now)
    dates: tuple[date, ...] = ()
    comparisons: tuple[Comparison, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def is_worse(self) -> bool:
        return any(comparison.is_worse for comparison in self.comparisons)

    @property
    def title(self) -> str:
        if len(self.comparisons) == 1:
            return f"Driver verdict for {self.comparisons[0].headline}"
        if not self.comparisons:
            return "Driver verdict: nothing to compare"
        worse = sum(comparison.is_worse for comparison in self.comparisons)
        return f"Driver verdict: something is worse in {worse} of {len(self.comparisons)} comparisons"
