"""Old against new for one series: what each side gave, and the change between them."""

import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from datetime import date
from typing import Literal, NamedTuple, get_args

from pydantic import AwareDatetime

from gpubench_ops.records.base import Record
from gpubench_ops.records.commits import short
from gpubench_ops.records.measurement import Point
from gpubench_ops.records.result import Result
from gpubench_ops.records.status import Status

# Worst first.
Outcome = Literal["newly failing", "worse", "better", "mended", "same", "undecided", "not measured"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
# Adjacent pairs ran back to back. Matched pairs share a night or a commit. Otherwise nothing pairs the sides.
Design = Literal["adjacent pairs", "matched pairs", "unpaired"]
# A pair is one process of each side after the other, or one life of both, loaded together and taking turns.
Method = Literal["processes", "turns"]
IN_TURNS = "_in_turns"  # ends the name of a metric that was measured so
Ruling = Literal["pass", "fail", "undecided"]


class Observation(NamedTuple):
    """What one side gave on one occasion: a value, a failure, or neither, with a reason."""

    value: float | None
    night: date | None = None  # when it was measured: values of one night share that night's noise
    build: str | None = None
    repeats: tuple[float, ...] = ()  # the values that `value` is the median of
    failure: Status | None = None
    reason: str | None = None
    quarantined: bool = False
    machine: Hashable = None  # differs between two nights that have an upgrade between them


Pair = tuple[Observation, Observation]  # old, new


def in_turns(point: Point) -> Point:
    """Returns the point that stores another's turns. Its series is its own, so it mixes with no history."""
    return point.replace(metric=point.metric + IN_TURNS, watched=False)


def observations_of(result: Result, quarantined: Mapping[int, str]) -> dict[Point, Observation]:
    """Returns a result's last word on each point. `quarantined` says, by position, why a value must not be used."""
    found = {}
    for position, one in enumerate(result.measurements):
        value = None if position in quarantined else one.value
        found[one.point] = Observation(
            value,
            result.job.night,
            result.fingerprint.build,
            repeats=() if value is None else tuple(map(statistics.median, one.samples)),
            failure=one.status if one.is_failure and one.status is not Status.CANCELLED else None,
            reason=quarantined.get(position, one.reason),
            quarantined=position in quarantined,
        )
    return found


class Basis(Record):
    """What one side of a change rests on. `failure` and `reason` are the latest of those without a value."""

    nights: tuple[date, ...] = ()
    builds: tuple[str, ...] = ()
    values: int = 0
    failures: int = 0
    quarantined: int = 0
    failure: Status | None = None
    reason: str | None = None


class Change(Record):
    """`change_pct` is 100 x (new / old - 1). Its interval is None where the values cannot bound it."""

    outcome: Outcome
    old: float | None = None
    new: float | None = None
    change_pct: float | None = None
    low_pct: float | None = None
    high_pct: float | None = None
    confidence: float = 0.95
    pairs: int = 0
    design: Design | None = None  # None in what release 0.1.0 stored
    method: Method = "processes"
    night_noise_pct: float | None = None  # None for adjacent pairs, which share their night
    assumed_noise_pct: float | None = None  # where a side has had too few nights to show its own
    old_basis: Basis = Basis()
    new_basis: Basis = Basis()

    @property
    def is_worse(self) -> bool:
        return self.outcome in ("worse", "newly failing")

    @property
    def has_values(self) -> bool:
        """Whether both sides gave values, which were compared."""
        return self.outcome in ("worse", "better", "same", "undecided")

    @property
    def why_no_value(self) -> str | None:
        """Says why a side has no value."""
        sides = {"old": (self.old, self.old_basis), "new": (self.new, self.new_basis)}
        said = [
            ": ".join(
                filter(None, [name, basis.failure, basis.reason or (None if basis.failure else "no result")])
            )
            for name, (value, basis) in sides.items()
            # Earlier releases' verdicts kept a failure without the other side's value.
            if value is None and (basis.failure or self.outcome not in ("newly failing", "mended"))
        ]
        return "; ".join(said) or None


class SeriesChange(Change):
    """A change with the names of its series. Where the sides differ in a name, it is the new side's."""

    host: str = ""
    gpu: str = ""
    # Only where it is another one.
    old_host: str | None = None
    old_gpu: str | None = None
    environment: str = ""
    suite: str
    model: str
    test: str
    metric: str
    unit: str
    together: tuple[str, ...] = ()  # the tests whose pairs it pools, if it is no series of its own
    part: int = 0  # its place among the comparison's `parts`
    # A number that this machine cannot give has no ruling.
    gate: Ruling | None = None
    tolerance_pct: float | None = None
    loss_pct: float | None = None  # the change, signed so that worse is more
    max_loss_pct: float | None = None  # with 95% confidence, for this row by itself

    @property
    def name(self) -> str:
        return f"{self.environment} / {self.model}, {self.test}"

    @property
    def place(self) -> str:
        gpus = f"{self.gpu} against {self.old_gpu}" if self.old_gpu else self.gpu
        hosts = f"{self.host} against {self.old_host}" if self.old_host else self.host
        return " / ".join(name for name in (hosts, gpus) if name not in ("", "unknown"))


def worst_first(changes: Iterable[SeriesChange]) -> list[SeriesChange]:
    return sorted(changes, key=lambda change: (OUTCOMES.index(change.outcome), -abs(change.change_pct or 0)))


def tally(outcomes: Iterable[Outcome]) -> str:
    counts = Counter(outcomes)
    return ", ".join(f"{counts[name]} {name}" for name in OUTCOMES if counts[name]) or "nothing to pair"


class Gate(Record):
    """Whether the new side is shown to be fine, with the reasons if it is not, and what would settle it."""

    result: Ruling
    tolerance_pct: float
    reasons: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()


By = Literal["date", "environment", "driver", "build"]


class Part(Record):
    """One old side and one new side, named as a title names them."""

    by: str  # "date", "environment", "host" or a fingerprint's field
    old: str
    new: str
    # Where the new side ran, if it was measured for the comparison.
    host: str = ""
    environment: str = ""
    changed: dict[str, tuple[str, str]] = {}  # each fingerprint field that differs, old and new
    no_partner: dict[date, tuple[str, ...]] = {}  # a backfill's cases that have no old result, by date

    @property
    def place(self) -> str:
        return " / ".join(filter(None, [self.host, self.environment]))

    @property
    def title(self) -> str:
        sides = f"{short(self.new)} against {short(self.old)}"
        if self.by in ("date", "environment", "build"):
            return sides
        rivals = {name.partition("_")[0] for name in self.changed if name != "kernel_options"}
        rivals -= {self.by.partition("_")[0]}
        others = " and ".join(name for name in ("driver", "kernel", "firmware") if name in rivals)
        return f"{self.by.replace('_', ' ').capitalize()} {sides}" + f", with another {others}" * bool(others)


class Comparison(Record):
    """The new side against the old, from stored results, from pairs or from a backfill.

    A backfill has a part for each environment of each host, and the others have one.
    """

    by: str
    old: str
    new: str
    evidence: str
    series: tuple[SeriesChange, ...]
    gate: Gate
    parts: tuple[Part, ...] = ()
    unmatched: tuple[SeriesChange, ...] = ()  # the series that only one side ran
    notes: tuple[str, ...] = ()
    # Only where the sides were measured for it.
    setup: dict[str, tuple[str, str]] = {}  # what each side ran on and with, old and new
    kernels: tuple[str, ...] = ()
    result_ids: tuple[str, ...] = ()
    dates: tuple[date, ...] = ()  # those that a backfill measured
    # Only where it is kept, as a verdict.
    id: str | None = None
    made_at: AwareDatetime | None = None

    def rows_of(self, part: int) -> list[SeriesChange]:
        return [row for row in self.series if row.part == part]

    @property
    def tally(self) -> str:
        return tally(row.outcome for row in self.series)

    @property
    def title(self) -> str:
        """Names the change, where it was measured, and what was found."""
        if not self.parts:
            return f"{self.new} against {self.old}: {self.tally}" if self.series else "Nothing to compare"
        names = list(dict.fromkeys(part.title for part in self.parts))
        names[2:] = [f"{len(names) - 2} more"] * (len(names) > 2)
        hosts = sorted({part.host for part in self.parts if part.host})
        where = f" on {hosts[0] if len(hosts) == 1 else f'{len(hosts)} hosts'}" if hosts else ""
        return f"{'; '.join(names)}{where}: {self.tally}" + ", incomplete" * (self.gate.result == "undecided")
