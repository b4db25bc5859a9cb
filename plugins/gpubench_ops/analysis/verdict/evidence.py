"""All that a verdict on one series may rest on."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gpubench_ops.analysis.attribution import changed_fields
from gpubench_ops.records import Metric, Purpose
from gpubench_ops.records.commits import same_commit
from gpubench_ops.records.history import Acceptance, BuildPair, Night, Step

Changes = dict[str, tuple[str, str]]
# Proven on any series, by the kind of finding and the commit: the changes that it made there, in percent.
Culprits = Mapping[tuple[str, str], Sequence[float]]
_NIGHTS_ASKED = 3  # on either side of a change, for the fields that a failed or imported run did not record


class Commit(NamedTuple):
    """One of the commits between two builds."""

    build: str  # its name in pairs: an environment's own llama.cpp reports a short one
    commit: str
    subject: str | None = None
    is_child: bool = True  # of the one before it; not so where the history was rewritten
    merged: str | None = None  # the tip of the branch that it merges
    alike: str = (
        ""  # the later commits that it stands for, `build` among them, up to one with the same programs
    )

    @property
    def commits(self) -> tuple[str, ...]:
        return self.commit, *self.alike.split()

    def is_at(self, commit: str) -> bool:
        return any(same_commit(own, commit) for own in self.commits)

    @property
    def is_a_revert(self) -> bool:
        return 'revert "' in (self.subject or "").lower()

    def reverts(self, other: "Commit") -> bool:
        return bool(other.subject) and f'revert "{other.subject}'.lower() in (self.subject or "").lower()


Ranges = Mapping[tuple[str, str], Sequence[Commit]]  # by their two ends; empty without a git history


Suspects = Mapping[str, Sequence[float]]  # commits, with the changes that each made elsewhere
Suspected = Mapping[tuple[str, str], Sequence[float]]  # the same, by the builds of its parent and itself


def suspects_among(
    ranges: Ranges, commits: Sequence[Commit], suspects: Suspects, change_pct: float | None = None
) -> list[tuple[int, Commit]]:
    """Returns them with their positions: first the one that did most like this elsewhere, and then the latest."""
    latest_first = [one for one in brought_in(ranges, commits) if one[1].commit in suspects][::-1]
    return sorted(latest_first, key=lambda one: doublings_apart(change_pct, suspects[one[1].commit]))


def doublings_apart(change_pct: float | None, others_pct: Sequence[float]) -> int:
    """Says how far a change is from the nearest of these. It is rounded, so that noise seldom changes it."""
    return round(
        min((abs(math.log2(abs(one / change_pct))) for one in others_pct if one and change_pct), default=0)
    )


def count_after_first(commits: Sequence[Commit]) -> int:
    """Counts a range's commits, with those that another stands for."""
    return sum(len(one.commits) for one in commits) - 1


def branch_of(ranges: Ranges, parent: Commit, merge: Commit) -> Sequence[Commit] | None:
    """Returns the commits that a merge brings in, after the one that they branched from. None until listed."""
    listed = ranges.get((parent.commit, merge.merged)) if merge.merged else ()
    return listed and listed[0 if listed[1].is_child else 1 :]


def brought_in(ranges: Ranges, commits: Sequence[Commit]) -> Iterator[tuple[int, Commit]]:
    """Yields each commit after the first, and each that it is known to merge, with its position."""
    for index in range(1, len(commits)):
        yield index, commits[index]
        branch = branch_of(ranges, commits[index - 1], commits[index])
        yield from ((index, inner) for _, inner in brought_in(ranges, branch or ()))


@dataclass(frozen=True)
class Evidence:
    """One series' stored results, oldest first, and the facts that were stored about them."""

    metric: Metric
    nights: Sequence[Night]
    fingerprints: Mapping[str, Mapping[str, str]]
    processes: Sequence[Night] = ()  # every one of each night's own build, re-runs too
    pairs: Sequence[BuildPair] = ()
    turns: Sequence[BuildPair] = ()  # never pooled with those
    # Without their values. They still say which build and machine a night had.
    excluded: Sequence[Night] = ()
    steps: Sequence[Step] = ()
    acceptances: Sequence[Acceptance] = ()
    ranges: Ranges = field(default_factory=dict)
    # A commit, and a later build, to the build without that commit. None where it does not revert cleanly.
    reverts: Mapping[tuple[str, str], str | None] = field(default_factory=dict)
    culprits: Culprits = field(default_factory=dict)
    # Those that are proven on its metric, in any test of its case.
    culprits_of_its_case: Collection[tuple[str, str]] = ()
    standing_failures: Collection[str] = ()  # the culprits for which some series still fails
    # Names the host's other environments in which two builds made no such change, in percent, or did not fail.
    spared: Callable[[tuple[str, str], float | None], Sequence[str]] = lambda builds, change_pct: ()
    runs_old_builds: bool = False
    thorough: bool = False
    fails_at_any_rate: bool = False  # its failures stand for slow processes, which a busy machine has many of

    @cached_property
    def points(self) -> list[Night]:
        return [night for night in self.nights if night.valid]

    @property
    def latest(self) -> Night:
        """The night that further runs belong to."""
        return max([self.nights[-1], *self.excluded[-1:]], key=lambda night: night.night)

    @property
    def is_live(self) -> bool:
        return self.nights[-1].purpose != Purpose.IMPORTED

    @cached_property
    def min_change(self) -> float:
        """The smallest change that matters at any of the series' levels, as the logarithm of a ratio."""
        sizes = (abs(night.value or 0) for night in self.points) if self.metric.min_change else ()
        return self.metric.smallest_log(max(sizes, default=0))

    def build(self, night: Night) -> str | None:
        return self.fingerprints[night.fingerprint_id].get("build")

    def suspects(self, kind: str) -> Suspects:
        """A commit that crashes one series is no likelier than any other to have slowed this one."""
        return {commit: sizes for (of, commit), sizes in self.culprits.items() if of == kind}

    @cached_property
    def suspected(self) -> Suspected:
        """The commits that are proven to slow some series. One that came in a merge makes that merge one too."""
        return self._by_builds(self.suspects("regression"))

    @cached_property
    def suspected_in_its_case(self) -> Suspected:
        own = self.culprits_of_its_case
        return self._by_builds({commit: () for kind, commit in own if kind == "regression"})

    @property
    def before_standing_failures(self) -> list[str]:
        return [parent for parent, _ in self._by_builds(dict.fromkeys(self.standing_failures, ()))]

    def _by_builds(self, suspects: Suspects) -> Suspected:
        return {
            (commits[at - 1].build, commits[at].build): suspects[commit.commit]
            for commits in (self.ranges.values() if suspects else ())
            for at, commit in brought_in(self.ranges, commits)
            if commit.commit in suspects
        }

    @cached_property
    def reverts_of_culprits(self) -> frozenset[str]:
        """The commits that say they revert one which is proven to slow some series."""
        known = {one for commits in self.ranges.values() for _, one in brought_in(self.ranges, commits)}
        culprits = [one for one in known if ("regression", one.commit) in self.culprits]
        return frozenset(one.commit for one in known if any(map(one.reverts, culprits)))

    def reruns(self, night: Night) -> list[Night]:
        """Returns the processes of a night's build that were run again afterwards."""
        return [
            one for one in self.processes if one.night == night.night and one.purpose == Purpose.CONFIRMATION
        ]

    def changes(self, before: Sequence[Night], after: Sequence[Night]) -> Changes:
        """Returns the fields that differ where `before` ends and `after` begins.

        A field that a night did not record is taken from the nearest night on its side that did.
        """
        old, new = (
            {name: value for night in side for name, value in self.fingerprints[night.fingerprint_id].items()}
            for side in (before[-_NIGHTS_ASKED:], after[:_NIGHTS_ASKED][::-1])
        )
        return changed_fields(old, new)
