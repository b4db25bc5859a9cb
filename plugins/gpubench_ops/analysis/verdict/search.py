"""Finds every commit in a range that moved a series, from the pairs so far, and says what to measure next."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise

from gpubench_ops.analysis.bisection import CommitMark, Probe, next_step
from gpubench_ops.analysis.verdict.evidence import Commit, Request
from gpubench_ops.analysis.verdict.trials import Trial, Trials
from gpubench_ops.records.bisection import Bisection, BisectionStep

# A probe's log odds and fewest pairs. A wrong turn costs only time, since the proof would fail, so the first round
# is hasty. Each later one goes over the same pairs again, and asks for more.
_ROUNDS = ((3, 1), (6, 3), (10, 6))
# What is left of a range beside its culprits counts as unchanged at these log odds: a loss of just the size that
# is sought slips through one time in twenty, and a larger one hardly ever.
_UNCHANGED = 3
_SUSPECTS_TRIED = 3


@dataclass(frozen=True)
class Step:
    """Two commits that are proven to differ."""

    old: Commit
    new: Commit
    trial: Trial
    conclusion: str | None = None  # why it stays a range
    searching: bool = False
    suspect: Commit | None = None  # another series' culprit, which is being tried on this one

    @property
    def is_culprit(self) -> bool:
        return not (self.conclusion or self.searching)


@lru_cache(maxsize=1024)
def shown(trial: Trial, commit: Commit, against: Commit, mark: CommitMark | None) -> BisectionStep:
    """Returns a trial as an alert shows it."""
    change = trial.change
    return BisectionStep(
        commit=commit.commit,
        against=against.commit,
        subject=commit.subject,
        pairs=tuple((pair.old.value or 0, pair.new.value or 0) for pair in trial.pairs),
        verdict=mark,
        outcome=change.outcome,
        change_pct=change.change_pct,
        low_pct=change.low_pct,
        high_pct=change.high_pct,
        reason=change.why_no_value,
    )


def range_conclusion(commits: Sequence[Commit]) -> str | None:
    """Says why the last of these commits cannot be blamed alone, though none between could be told from it."""
    if not all(commit.is_child for commit in commits[1:]):
        return "the history was rewritten"
    return (
        f"{len(commits) - 1} commits; those between cannot be built or measured" if len(commits) > 2 else None
    )


@dataclass
class Search:
    """`commits` run from one build to another that is proven to differ from it.

    Its steps follow from the proofs alone. `suspects` and `likely` only choose what is measured first: commits
    that may be culprits, and builds on either side of where the change seems to lie.
    """

    commits: Sequence[Commit]
    trials: Trials
    suspects: Collection[str] = ()
    likely: Sequence[str] = ()
    steps: list[Step] = field(default_factory=list)
    request: Request | None = None

    def __post_init__(self) -> None:
        self._at = {commit.build: index for index, commit in enumerate(self.commits)}
        proofs = self._proofs()
        ends = [0, *(end for proof in proofs for end in proof), len(self.commits) - 1]
        for old, new in proofs:
            conclusion = range_conclusion(self.commits[old : new + 1])
            self.steps.append(Step(self.commits[old], self.commits[new], self._trial(old, new), conclusion))
        # A revert and a second culprit of the same size would leave the rest of the range looking unchanged.
        reverts = [i for i, c in enumerate(self.commits) if i and any(c.reverts(s.new) for s in self.steps)]
        for index in reverts:
            self._ask_while_open(self._trial(index - 1, index), 0, _UNCHANGED)
        for old, new in zip(ends[::2], ends[1::2], strict=True):
            if old < new and (trial := self._trial(old, new)).direction:
                self.steps.append(self._narrow(old, new, trial))
            elif old < new:
                self._ask_while_open(trial, 0, _UNCHANGED)
        self.steps.sort(key=lambda step: self._at[step.new.build])

    def bisection(self, step: Step, case: str = "") -> Bisection:
        """Returns the search for one of its steps, as an alert shows it."""
        tried = [(self._at.get(old), self._at.get(new)) for old, new in self.trials]
        probes = [(a, b) for a, b in tried if a is not None and b is not None and a < b]
        own = (self._at[step.old.build], self._at[step.new.build])
        steps = []
        for old, new in probes:
            trial = self._trial(old, new)
            is_nightly = all(pair.purpose == "nightly" for pair in trial.pairs)
            if not (is_nightly or (step.is_culprit and (old, new) == own)):
                mark = self._mark(trial, step.trial.size, *_ROUNDS[0])
                steps.append(shown(trial, self.commits[new], self.commits[old], mark))
        return Bisection(
            case=case,
            good=self.commits[0].commit,
            bad=self.commits[-1].commit,
            commits=len(self.commits) - 1,
            steps=tuple(steps),
            proof=shown(step.trial, step.new, step.old, "bad") if step.is_culprit else None,
            narrowed=(step.old.commit, step.new.commit),
            conclusion=step.conclusion,
        )

    def _trial(self, old: int, new: int) -> Trial:
        return self.trials.of(self.commits[old].build, self.commits[new].build)

    def _proofs(self) -> list[tuple[int, int]]:
        """Returns the neighbours that are proven to differ. Commits that cannot be measured do not part them."""
        last = len(self.commits) - 1
        usable = [
            i for i, c in enumerate(self.commits) if c.build not in self.trials.broken or i in (0, last)
        ]
        return [
            (old, new)
            for old, new in pairwise(usable)
            if self.trials.count(self.commits[old].build, self.commits[new].build)
            and self._trial(old, new).direction
        ]

    def _ask_while_open(self, trial: Trial, size: float, bound: float) -> bool:
        """Asks for pairs until the builds are proven to differ, or do not by half of `size`. Says if it asked."""
        loss = max(trial.sought, abs(size) / 2)
        if is_open := trial.is_open(loss, loss if size < 0 else 2 * loss, bound):
            self.request = self.request or Request("search", trial.old, trial.new, trial.lacking(loss, bound))
        return is_open

    def _narrow(self, old: int, new: int, whole: Trial) -> Step:
        """Goes on with the search between two commits that differ, and have no proven culprit between them."""
        ends = self.commits[old], self.commits[new]
        suspects = [i for i in range(new, old, -1) if self.commits[i].commit in self.suspects]
        for index in suspects[:_SUSPECTS_TRIED]:
            if self._ask_while_open(self._trial(index - 1, index), whole.size, _UNCHANGED):
                return Step(*ends, whole, searching=True, suspect=self.commits[index])
        builds = [commit.build for commit in self.commits[old : new + 1]]
        for bound, fewest in _ROUNDS:
            marks: dict[str, CommitMark] = dict.fromkeys(
                self.trials.broken.intersection(builds[1:-1]), "skip"
            )
            for build in builds[1:-1]:
                if build not in marks and self.trials.count(builds[0], build):
                    mark = self._mark(self.trials.of(builds[0], build), whole.size, bound, fewest)
                    marks |= {build: mark} if mark else {}
            found = next_step(builds, marks, self.likely)
            if isinstance(found, Probe):
                self.request = self.request or Request("search", builds[0], found.commit)
                return Step(*ends, whole, searching=True)
            if self._ask_while_open(self.trials.of(found.good, found.bad), whole.size, bound):
                return Step(*ends, whole, searching=True)
        return Step(*ends, whole, "no single commit could be shown to be at fault")

    def _mark(self, trial: Trial, size: float, bound: float, fewest: int) -> CommitMark | None:
        """Says whether the new build has at least half of a change. None while more pairs are needed."""
        odds, count = trial.log_odds(size), len(trial.differences)
        # A commit that has just half of it would never be decided, and either side of it has a culprit.
        if count >= 2 * bound or (count >= fewest and abs(odds) >= bound):
            return "bad" if odds > 0 else "good"
        return "skip" if trial.is_spent else None
