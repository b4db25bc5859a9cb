"""A driver verdict: what a backfill, or two environments in pairs, found."""

from collections.abc import Iterable, Sequence
from datetime import date
from typing import Literal, Self

from pydantic import AwareDatetime, Field

from gpubench_ops.records.base import Record, utc_now
from gpubench_ops.records.change import Basis, Outcome, SeriesChange, tally
from gpubench_ops.records.status import Status

MAX_PAIRS = 20  # by default, a test that so many adjacent pairs have not decided is undecided


class Side(Record):
    environment: str
    driver: str | None = None

    @property
    def label(self) -> str:
        return f"{self.environment} ({self.driver})" if self.driver else self.environment


class Failure(Record):
    suite: str
    model: str
    test: str
    status: Status
    reason: str | None = None
    builds: tuple[str, ...] = ()


def _failures(failing: Iterable[tuple[SeriesChange, Basis]]) -> list[Failure]:
    """Gives one for each test, whatever the number of its metrics."""
    by_test = {
        (row.suite, row.model, row.test): Failure(
            suite=row.suite,
            model=row.model,
            test=row.test,
            status=side.failure,
            reason=side.reason,
            builds=side.builds,
        )
        for row, side in failing
        if side.failure
    }
    return list(by_test.values())


class DriverComparison(Record):
    host: str
    old: Side
    new: Side
    changed: dict[str, tuple[str, str]] = {}  # each fingerprint field that differs, old and new
    changes: tuple[SeriesChange, ...] = ()
    new_failures: tuple[Failure, ...] = ()
    mended_failures: tuple[Failure, ...] = ()
    no_partner: dict[date, tuple[str, ...]] = {}  # the cases that have no old result, by date
    notes: tuple[str, ...] = ()
    result_ids: tuple[str, ...] = ()

    def showing(self, rows: Sequence[SeriesChange]) -> Self:
        """Returns the comparison with these rows, sorted into numbers, failures and notes."""
        unmeasured = (
            f"{r.model} {r.test} was not measured: {r.why_no_value}"
            for r in rows
            if r.outcome == "not measured"
        )
        return self.replace(
            changes=[row for row in rows if row.has_values],
            new_failures=_failures((row, row.new_basis) for row in rows if row.outcome == "newly failing"),
            mended_failures=_failures((row, row.old_basis) for row in rows if row.outcome == "mended"),
            notes=[*self.notes, *dict.fromkeys(unmeasured)],
        )

    @property
    def is_empty(self) -> bool:
        return not (self.changes or self.new_failures or self.mended_failures)

    @property
    def is_worse(self) -> bool:
        return bool(self.new_failures) or any(change.outcome == "worse" for change in self.changes)

    @property
    def tally(self) -> str:
        failing: list[Outcome] = ["newly failing"] * len(self.new_failures)
        mended: list[Outcome] = ["mended"] * len(self.mended_failures)
        return tally([*failing, *mended, *(change.outcome for change in self.changes)])

    @property
    def headline(self) -> str:
        return f"{self.host}: {self.new.label} against {self.old.label}: {self.tally}"


class DriverVerdict(Record):
    format: Literal[1] = 1
    id: str
    kind: Literal["backfill", "pairs"]
    made_at: AwareDatetime = Field(default_factory=utc_now)
    dates: tuple[date, ...] = ()
    comparisons: tuple[DriverComparison, ...] = ()
    notes: tuple[str, ...] = ()
    unjudged: tuple[str, ...] = ()  # those of the notes that say what could not be judged

    def leaving_open(self, unjudged: Iterable[str]) -> Self:
        """Returns the verdict with these lines on what it could not judge. They come before its other notes."""
        lines = tuple(dict.fromkeys((*self.unjudged, *unjudged)))
        return self.replace(unjudged=lines, notes=tuple(dict.fromkeys((*lines, *self.notes))))

    @property
    def is_worse(self) -> bool:
        return any(comparison.is_worse for comparison in self.comparisons)

    @property
    def is_fine(self) -> bool:
        """Whether the new side was shown to be fine, which takes more than finding nothing worse."""
        is_empty = all(comparison.is_empty for comparison in self.comparisons)
        return not (self.is_worse or self.unjudged or is_empty)

    @property
    def title(self) -> str:
        if not self.comparisons:
            return "Driver verdict: nothing to compare"
        kind = "Incomplete driver verdict" if self.unjudged else "Driver verdict"
        if len(self.comparisons) == 1:
            return f"{kind} for {self.comparisons[0].headline}"
        worse = sum(comparison.is_worse for comparison in self.comparisons)
        found = f"something is worse in {worse} of" if worse else "nothing was found worse in"
        return f"{kind}: {found} {len(self.comparisons)} comparisons"
