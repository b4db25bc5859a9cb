"""Searches for the commit with which a way of failing began."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gpubench_ops.analysis.bisection import CommitMark, Probe, next_step
from gpubench_ops.analysis.verdict.evidence import (
    Commit,
    Ranges,
    Suspects,
    branch_of,
    count_after_first,
    suspects_among,
)
from gpubench_ops.analysis.verdict.findings import Request
from gpubench_ops.analysis.verdict.search import NO_CULPRIT, range_conclusion, shown
from gpubench_ops.analysis.verdict.trials import BY_CHANCE, MOST_PAIRS, Trial, Trials, does_not_run
from gpubench_ops.records import Status
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.records.change import Observation

CHANCE = 0.05  # the share of processes that published logs show to crash for no reason
_RAREST = 0.3  # the least share of runs that a fault is taken to strike
# Log odds for a commit's mark in the search, and for the proof.
PROBE, PROOF = 4.4, 8.0
# A search would stop at a failure that was fixed and came back, so this many later commits are tried too.
_LATER_COMMITS = 8
# A sign test on the pairs in which one side alone shows it. Alike builds get so far ahead one time in 1,000.
_LEAD, _SETBACK = 10, 3


@dataclass(frozen=True)
class Symptom:
    """A way of failing, and the share of runs that show it."""

    status: Status
    rate: float = 1.0
    may_be_common: bool = False  # among builds that do not have it

    def is_shown_by(self, failure: Status | None) -> bool:
        return failure is self.status or (failure in BY_CHANCE and self.status in BY_CHANCE)

    def sets_apart(self, trial: Trial) -> bool | None:
        """Says whether the new build shows it more often than the old. None while more pairs are needed."""
        if not self.may_be_common:
            return True
        shown = [(self.is_shown_by(p.old.failure), self.is_shown_by(p.new.failure)) for p in trial.pairs]
        ahead, behind = shown.count((False, True)), shown.count((True, False))
        if ahead - _SETBACK * behind >= _LEAD:
            return True
        return False if behind > _SETBACK or len(shown) >= MOST_PAIRS else None

    def mark(self, side: Sequence[Observation], bound: float) -> CommitMark | None:
        """Says whether a build has it. None while more runs are needed."""
        has = sum(self.is_shown_by(one.failure) for one in side)
        # Whatever becomes of a program that was built, its build did not fail.
        is_build = self.status is Status.BUILD_FAILED
        lacks = len(side) - has if is_build else sum(one.value is not None for one in side)
        if self.status in BY_CHANCE:
            odds, if_rare = (
                has * math.log(rate / CHANCE) + lacks * math.log((1 - rate) / (1 - CHANCE))
                for rate in (min(max(self.rate, _RAREST), 0.9), _RAREST)
            )
            # The rate may be that of an unlucky build. One that shows it less often, yet beyond chance, is not good.
            odds = if_rare if has > 1 and odds < 0 < if_rare else odds
        else:
            odds = (has - lacks) * PROBE
        if abs(odds) >= bound:
            return "bad" if odds > 0 else "good"
        return "skip" if len(side) >= MOST_PAIRS or (not has and not lacks and does_not_run(side)) else None


@dataclass
class FailureSearch:
    """Searches for the commit with which a symptom began, between a build that lacks it and one that has it."""

    commits: Sequence[Commit]
    trials: Trials
    symptom: Symptom
    ranges: Ranges = field(default_factory=dict)
    suspects: Suspects = field(default_factory=dict)
    request: Request | None = None
    suspect: Commit | None = None  # another series' culprit, which is being tried on this one
    bisection: Bisection = field(default_factory=lambda: Bisection(case="", good="", bad=""))
    _marks: dict[str, CommitMark] = field(default_factory=dict)

    def run(self) -> "FailureSearch":
        first, last = self.commits[0], self.commits[-1]
        count = count_after_first(self.commits)
        self.bisection = Bisection(case="", good=first.commit, bad=last.commit, commits=count)
        self._search()
        steps = [
            shown(self.trials.of(first.build, c.build), c, first, self._marks[c.build])
            for c in self.commits
            if c.build in self._marks
        ]
        self.bisection = self.bisection.replace(steps=[*steps, *self.bisection.steps])
        return self

    def _search(self) -> None:
        builds = [commit.build for commit in self.commits]
        for index, commit in suspects_among(self.ranges, self.commits, self.suspects):
            if self._prove(index - 1, index) is not False:
                self.suspect = commit
                return
        for bound in (PROBE, PROOF):
            tried = (self.trials.of(builds[0], b) for b in builds[1:-1] if self.trials.machines(builds[0], b))
            marks = {trial.new: self.symptom.mark(trial.sides[1], bound) for trial in tried}
            self._marks = {build: mark for build, mark in marks.items() if mark}
            found = next_step(builds, self._marks)
            later = [] if isinstance(found, Probe) else builds[builds.index(found.bad) + 1 : -1]
            spread = later[:: math.ceil(len(later) / _LATER_COMMITS) or 1]
            # One failure is enough here, since it only confirms what the search expects.
            doubtful = (b for b in spread if b not in self._marks and not self._has_only_failed(builds[0], b))
            if isinstance(found, Probe) or (probe := next(doubtful, None)):
                self.request = Request(
                    "search", builds[0], found.commit if isinstance(found, Probe) else str(probe)
                )
                return
            if self._prove(builds.index(found.good), builds.index(found.bad)) is not False:
                return
        self.bisection = self.bisection.replace(conclusion=NO_CULPRIT)

    def _has_only_failed(self, old: str, new: str) -> bool:
        pairs = self.trials.of(old, new).pairs
        return bool(pairs) and all(self.symptom.is_shown_by(pair.new.failure) for pair in pairs)

    def _prove(self, old: int, new: int) -> bool | None:
        """Says whether the later commit has the symptom and the earlier lacks it. None while pairs are needed."""
        parent, commit = self.commits[old], self.commits[new]
        trial = self.trials.of(parent.build, commit.build)
        before, after = (self.symptom.mark(side, PROOF) for side in trial.sides)
        is_apart = self.symptom.sets_apart(trial)
        if before in ("bad", "skip") or after in ("good", "skip") or is_apart is False:
            return False
        if not (before and after and is_apart):
            self.request = Request("search", trial.old, trial.new)
            return None
        conclusion = range_conclusion(self.commits[old : new + 1])
        self.bisection = self.bisection.replace(
            narrowed=(parent.commit, commit.commit),
            conclusion=conclusion,
            proof=None if conclusion else shown(trial, commit, parent, "bad"),
        )
        if commit.merged and not conclusion:
            self._search_branch(parent, commit)
        return True

    def _search_branch(self, parent: Commit, merge: Commit) -> None:
        """Goes on among the commits that a merge brings in. If none of them fails so, it is the merge that does."""
        if (branch := branch_of(self.ranges, parent, merge)) is None:
            self.request = Request("list", parent.commit, str(merge.merged))
        elif len(branch) > 1:
            inner = replace(self, commits=branch, _marks={}).run()
            self.request, found = inner.request, inner.bisection
            if found.culprit:
                self.bisection = self.bisection.replace(
                    narrowed=found.narrowed, proof=found.proof, steps=found.steps
                )
        if self.request:
            self.bisection = self.bisection.replace(proof=None)
