"""Finds the stretches in which a series fails, always or on most runs, and the commits that began them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from gpubench_ops.analysis.attribution import cause_of
from gpubench_ops.analysis.bisection import CommitMark, Probe, next_step
from gpubench_ops.analysis.verdict.evidence import Commit, Evidence, Finding, Request
from gpubench_ops.analysis.verdict.search import range_conclusion, shown
from gpubench_ops.analysis.verdict.trials import BY_CHANCE, MOST_PAIRS, Trials, does_not_run
from gpubench_ops.records import Status
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.records.change import Observation
from gpubench_ops.records.history import Night

# Page's CUSUM between one crash in twenty, which published logs show by chance, and one in two.
_CHANCE = 0.05
_FAILED, _RAN = math.log(0.5 / _CHANCE), math.log(0.5 / (1 - _CHANCE))
_CALLED = 3 * _FAILED - 1e-9
_MOST_RERUNS = 12  # a night
# Log odds for a commit's mark in the search, and for the proof.
_PROBE, _PROOF = 4.4, 8.0
# A search would stop at a failure that was mended and came back, so this many later commits are tried too.
_LATER_COMMITS = 8
# A case that is too large or too new for its machine was never expected to run.
_NEVER_FITTED = (Status.OUT_OF_MEMORY, Status.UNSUPPORTED)


@dataclass(frozen=True)
class Symptom:
    """A way of failing, and the share of runs that show it."""

    status: Status
    rate: float = 1.0

    def is_shown_by(self, failure: Status | None) -> bool:
        return failure is self.status or (failure in BY_CHANCE and self.status in BY_CHANCE)

    def mark(self, side: Sequence[Observation], bound: float) -> CommitMark | None:
        """Says whether a build has it. None while more runs are needed."""
        has = sum(self.is_shown_by(one.failure) for one in side)
        # Whatever becomes of a program that was built, its build did not fail.
        is_build = self.status is Status.BUILD_FAILED
        lacks = len(side) - has if is_build else sum(one.value is not None for one in side)
        if self.status in BY_CHANCE:
            rate = min(max(self.rate, 0.3), 0.9)
            odds = has * math.log(rate / _CHANCE) + lacks * math.log((1 - rate) / (1 - _CHANCE))
        else:
            odds = (has - lacks) * _PROBE
        if abs(odds) >= bound:
            return "bad" if odds > 0 else "good"
        return "skip" if len(side) >= MOST_PAIRS or (not has and not lacks and does_not_run(side)) else None


@dataclass
class FailureSearch:
    """Searches for the commit with which a symptom began, between a build that lacks it and one that has it."""

    commits: Sequence[Commit]
    trials: Trials
    symptom: Symptom
    suspects: frozenset[str] = frozenset()
    request: Request | None = None
    suspect: Commit | None = None  # another series' culprit, which is being tried on this one
    bisection: Bisection = field(init=False)

    def __post_init__(self) -> None:
        self._marks: dict[str, CommitMark] = {}
        first, last = self.commits[0], self.commits[-1]
        self.bisection = Bisection(case="", good=first.commit, bad=last.commit, commits=len(self.commits) - 1)
        self._search()
        steps = [
            shown(self.trials.of(first.build, c.build), c, first, self._marks[c.build])
            for c in self.commits
            if c.build in self._marks
        ]
        self.bisection = self.bisection.replace(steps=steps)

    def _search(self) -> None:
        builds = [commit.build for commit in self.commits]
        for index in range(len(builds) - 1, 0, -1):
            if self.commits[index].commit in self.suspects and self._prove(index - 1, index) is not False:
                self.suspect = self.commits[index]
                return
        for bound in (_PROBE, _PROOF):
            tried = (self.trials.of(builds[0], b) for b in builds[1:-1] if self.trials.count(builds[0], b))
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
        self.bisection = self.bisection.replace(conclusion="no single commit could be shown to be at fault")

    def _has_only_failed(self, old: str, new: str) -> bool:
        pairs = self.trials.of(old, new).pairs
        return bool(pairs) and all(self.symptom.is_shown_by(pair.new.failure) for pair in pairs)

    def _prove(self, old: int, new: int) -> bool | None:
        """Says whether the later commit has the symptom and the earlier lacks it. None while pairs are needed."""
        parent, commit = self.commits[old], self.commits[new]
        trial = self.trials.of(parent.build, commit.build)
        before, after = (self.symptom.mark(side, _PROOF) for side in trial.sides)
        if before in ("bad", "skip") or after in ("good", "skip"):
            return False
        if not (before and after):
            self.request = Request("search", trial.old, trial.new)
            return None
        conclusion = range_conclusion(self.commits[old : new + 1])
        self.bisection = self.bisection.replace(
            narrowed=(parent.commit, commit.commit),
            conclusion=conclusion,
            proof=None if conclusion else shown(trial, commit, parent, "bad"),
        )
        return True


@dataclass
class _Stretch:
    first: int
    status: Status
    failures: int = 0
    runs: int = 0
    streak: int = 0  # of good runs, at the end
    over: int | None = None

    @property
    def symptom(self) -> Symptom:
        return Symptom(self.status, self.failures / max(self.runs - self.streak, 1))

    @property
    def is_mended(self) -> bool:
        good = [Observation(1.0)] * self.streak
        return self.symptom.mark(good, _PROOF if self.status in BY_CHANCE else _PROBE) == "good"


class Failures:
    def __init__(self, evidence: Evidence) -> None:
        self._evidence, self._nights = evidence, evidence.nights
        self._stretches: list[_Stretch] = []
        self._doubtful: _Stretch | None = None
        self._score = 0.0
        self.requests: list[Request] = []
        for index, night in enumerate(self._nights):
            outcomes = evidence.attempts.get(night.night, ())
            if not (self._stretches or self._score or any(outcomes)):
                continue
            for failure in outcomes:
                self._read(index, failure)
        self.findings = [found for stretch in self._stretches if (found := self._finding(stretch))]
        self._ask_for_reruns()

    @property
    def suspect(self) -> Night | None:
        """The night of a failure that may have come by chance, while the latest night has no value."""
        return self._nights[self._doubtful.first] if self._doubtful and self._nights[-1].failed else None

    def _read(self, index: int, failure: Status | None) -> None:
        standing = [stretch for stretch in self._stretches if stretch.over is None]
        is_known = any(stretch.symptom.is_shown_by(failure) for stretch in standing)
        if failure and not is_known and failure not in BY_CHANCE:
            standing.append(_Stretch(index, failure))
            self._stretches.append(standing[-1])
        elif failure and not is_known:
            self._doubtful = self._doubtful or _Stretch(index, failure)
        for stretch in filter(None, [*standing, self._doubtful]):
            if failure and stretch.symptom.is_shown_by(failure):
                stretch.failures, stretch.runs, stretch.streak = stretch.failures + 1, stretch.runs + 1, 0
            elif not failure or stretch.status is Status.BUILD_FAILED:
                stretch.runs, stretch.streak = stretch.runs + 1, stretch.streak + 1
                if stretch is not self._doubtful and stretch.is_mended:
                    stretch.over = index
        if doubtful := self._doubtful:
            self._score += _FAILED if failure in BY_CHANCE else 0 if failure else _RAN
            if self._score >= _CALLED:
                self._stretches.append(doubtful)
            if not 0 < self._score < _CALLED:
                self._doubtful, self._score = None, 0.0

    def _ask_for_reruns(self) -> None:
        evidence, tonight = self._evidence, self._nights[-1].night
        outcomes = evidence.attempts.get(tonight, ())
        is_doubtful = (
            self._doubtful and any(outcomes) and (outcomes[-1] in BY_CHANCE or self._score > _FAILED)
        )
        may_be_over = (
            any(s.over is None and s.streak for s in self._stretches) and outcomes and not outcomes[-1]
        )
        if (
            (is_doubtful or may_be_over)
            and evidence.is_live
            and len(evidence.reruns.get(tonight, ())) < _MOST_RERUNS
        ):
            self.requests.insert(0, Request("rerun"))

    def _finding(self, stretch: _Stretch) -> Finding | None:
        evidence, first = self._evidence, self._nights[stretch.first]
        is_build, is_wrong = stretch.status is Status.BUILD_FAILED, stretch.status is Status.WRONG_OUTPUT
        earlier = [
            n
            for n in self._nights[: stretch.first]
            if n.value is not None or (is_build and n.status != stretch.status)
        ]
        if not earlier and (stretch.status in _NEVER_FITTED or not evidence.is_live):
            return None
        failed = [
            n
            for n in self._nights[stretch.first :]
            if n.failed and stretch.symptom.is_shown_by(Status(n.status))
        ]
        said = [failed[-1].reason or stretch.status] if failed else []
        if stretch.failures < stretch.runs - stretch.streak or not failed:
            said.insert(0, f"{stretch.failures} of {stretch.runs} runs failed")
        # A failed job may end before it knows its driver, so only the nights on which it failed are asked.
        changed = evidence.changes(earlier, [first, *failed])
        finding = Finding(
            "failure",
            first,
            earlier[-1] if earlier else None,
            ": ".join(said if earlier else [f"it has never {'passed' if is_wrong else 'run'}", *said]),
            # Where the build changes every night, only running the old one can blame the code.
            cause=cause_of(changed, code_cleared="build" not in evidence.notable(changed, first)),
            changed=changed,
            status=stretch.status.value,
            over=None if stretch.over is None else self._nights[stretch.over].night,
        )
        can_run = evidence.runs_old_builds and evidence.is_live and "build" in changed
        return self._explained(finding, stretch.symptom) if can_run and stretch.over is None else finding

    def _explained(self, finding: Finding, symptom: Symptom) -> Finding:
        """Runs the last good build beside the first bad one, and searches between them if only that one fails."""
        evidence, (old, new) = self._evidence, finding.changed["build"]
        pairs = [pair for pair in evidence.pairs if pair.night >= finding.first_bad.night]
        trials = Trials(pairs, evidence.metric, evidence.min_change)
        trial = trials.of(old, new)
        before, after = (symptom.mark(side, _PROBE) for side in trial.sides)
        cleared = replace(finding, cause=cause_of(finding.changed, code_cleared=True))
        if before == "bad":
            return replace(
                cleared, evidence=f"{finding.evidence}; the last good build fails too", by_experiment=True
            )
        if before == "skip":
            return finding
        if after in ("good", "skip"):
            return cleared
        if not (before and after):
            self.requests.append(Request("check", old, new))
            return cleared
        bisection = Bisection(case="", good=old, bad=new)
        finding = replace(finding, cause="code", by_experiment=True, bisection=bisection)
        commits = evidence.commits.get((old, new))
        if commits == ():
            return replace(
                finding, bisection=bisection.replace(conclusion="there is no git history to search")
            )
        if commits is None:
            self.requests.append(Request("list", old, new))
            return finding
        search = FailureSearch(commits, trials, symptom, evidence.culprits)
        self.requests += filter(None, [search.request])
        proof, ends = search.bisection.culprit, search.bisection.narrowed or (old, new)
        return replace(
            finding,
            changed=finding.changed | {"build": ends},
            culprit=proof.commit
            if proof
            else search.suspect.commit
            if search.suspect and search.request
            else None,
            verified=proof is not None,
            bisection=search.bisection,
        )
