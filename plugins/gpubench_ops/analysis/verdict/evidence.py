"""All that a verdict on one series may rest on, and the parts of a verdict."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

from gpubench_ops.analysis.attribution import Cause, changed_fields
from gpubench_ops.records import Metric, Purpose, Status
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.records.change import Change, Observation
from gpubench_ops.records.history import BuildPair, Night

Kind = Literal["regression", "improvement", "failure", "missing", "budget"]
Changes = dict[str, tuple[str, str]]

# A field is routine if it changed at least this often, and at half of the series' latest points.
_ROUTINE_CHANGES, _ROUTINE_POINTS = 4, 30


class Commit(NamedTuple):
    """One of the commits between two builds."""

    build: str  # its name in pairs: an environment's own llama.cpp reports a short one
    commit: str
    subject: str | None = None
    is_child: bool = True  # of the one before it; not so where the history was rewritten

    def reverts(self, other: "Commit") -> bool:
        return bool(other.subject) and f'revert "{other.subject}'.lower() in (self.subject or "").lower()


class Inherited(NamedTuple):
    """A regression that release 0.1.0 found, with re-runs that are not stored as pairs."""

    first_bad: date
    baseline: float
    change_pct: float
    explained: bool


class Request(NamedTuple):
    """What a verdict wants measured next.

    - rerun: the latest night's build, alone.
    - check: two nights' builds, to see whether they differ.
    - list: no process, but the commits between two builds.
    - search: two commits, on the way to a culprit or to see whether one is mended.
    - link: the control against the build that later nights are held to.
    """

    aim: Literal["rerun", "check", "list", "search", "link"]
    old: str = ""
    new: str = ""
    times: int = 1  # of pairs or processes that are needed at least


@dataclass(frozen=True)
class Finding:
    """Something that is wrong with one series, or was until the night `over`."""

    kind: Kind
    first_bad: Night
    last_good: Night | None
    evidence: str
    cause: Cause = "unknown"
    changed: Changes = field(default_factory=dict)
    culprit: str | None = None
    verified: bool = False  # the culprit was measured against its parent, on this series
    by_experiment: bool = False  # two builds were run side by side
    bisection: Bisection | None = None
    change: Change | None = None
    status: str | None = None
    provisional: bool = False
    inherited: bool = False
    partly_mended: str | None = None  # by what
    over: date | None = None


@dataclass(frozen=True)
class Evidence:
    """One series' stored results, oldest first, and people's triage of them."""

    metric: Metric
    nights: Sequence[Night]
    fingerprints: Mapping[str, Mapping[str, str]]
    # Every process of each night's build, in order: None for one that gave a value, or how it failed.
    attempts: Mapping[date, Sequence[Status | None]] = field(default_factory=dict)
    reruns: Mapping[date, Sequence[Observation]] = field(default_factory=dict)  # those that were run alone
    pairs: Sequence[BuildPair] = ()
    commits: Mapping[tuple[str, str], Sequence[Commit]] = field(default_factory=dict)
    culprits: frozenset[str] = frozenset()  # proven on any series
    accepted: frozenset[str | date] = frozenset()  # culprits, and the first bad nights of other causes
    baseline_from: date = date.min
    inherited: Sequence[Inherited] = ()
    runs_old_builds: bool = False
    thorough: bool = False

    @cached_property
    def points(self) -> list[Night]:
        return [night for night in self.nights if night.valid and night.night >= self.baseline_from]

    @property
    def is_live(self) -> bool:
        return self.nights[-1].purpose != Purpose.IMPORTED

    @cached_property
    def min_change(self) -> float:
        """The larger of the metric's two limits, as a share of the series' size."""
        size = abs(self.points[0].value or 0) if self.points else 0
        return max(self.metric.min_change_pct / 100, self.metric.min_change / size if size else 0)

    def build(self, night: Night) -> str | None:
        return self.fingerprints[night.fingerprint_id].get("build")

    def changes(self, before: Sequence[Night], after: Sequence[Night]) -> Changes:
        """Returns the fields that differ where `before` ends and `after` begins.

        A field that a night did not record is taken from the nearest night on its side that did.
        """
        old, new = (
            {name: value for night in side for name, value in self.fingerprints[night.fingerprint_id].items()}
            for side in (before[-3:], after[:3][::-1])
        )
        return changed_fields(old, new)

    def notable(self, changed: Changes, at: Night) -> set[str]:
        """Returns the fields that do not change on most nights. One more new nightly build is no evidence."""
        index = bisect_right(self.points, at.night, key=lambda point: point.night) - 1
        return set(changed) - (self._routine_fields[index][1] if index >= 0 else set())

    @cached_property
    def changes_by_point(self) -> list[tuple[set[str], set[str]]]:
        """The fields that changed at each point, and those of them that are notable."""
        return [(changed, changed - routine) for changed, routine in self._routine_fields]

    @cached_property
    def _routine_fields(self) -> list[tuple[set[str], set[str]]]:
        """For each point, the fields that changed at it, and those that had changed at most points by then."""
        found: list[tuple[set[str], set[str]]] = [(set(), set())]
        counts: Counter[str] = Counter()
        for index, (old, new) in enumerate(pairwise(point.fingerprint_id for point in self.points), 1):
            changed = (
                set() if old == new else set(changed_fields(self.fingerprints[old], self.fingerprints[new]))
            )
            counts.update(changed)
            if index > _ROUTINE_POINTS:
                counts.subtract(found[index - _ROUTINE_POINTS][0])
            often = max(_ROUTINE_CHANGES, min(index, _ROUTINE_POINTS) / 2)
            found.append((changed, {name for name, count in counts.items() if count >= often}))
        return found
