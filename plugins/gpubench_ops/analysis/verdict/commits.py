"""Turns the code's moves into findings: which commits are at fault, and which of them have been mended."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from gpubench_ops.analysis.sequential import log_odds
from gpubench_ops.analysis.verdict.code import Code, Move
from gpubench_ops.analysis.verdict.evidence import Commit, Finding, Request
from gpubench_ops.analysis.verdict.search import Search, Step
from gpubench_ops.analysis.verdict.trials import Trial
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.records.change import Change
from gpubench_ops.records.commits import short

# A series is back, or not, at these log odds. So one that is still worse by its tolerance is called back one time in
# three thousand.
_BACK = 8
# The tolerance is twice the minimum change, or this share of one pair's noise, which takes about 30 pairs.
_TOLERANCE_DEVIATIONS = 0.7


@dataclass(eq=False)
class _Cause:
    """A step for the worse, and what became of it."""

    step: Step
    index: int  # of its first point
    search: Search | None
    measured: bool
    baseline: str  # the build that a later one must match
    left: Change | None = None
    partly_mended: str | None = None
    over: int | None = None


def _name(step: Step) -> str:
    if step.is_culprit:
        return f"commit {short(step.new.commit)} ({step.new.subject})"
    return f"a commit in {short(step.old.commit)}..{short(step.new.commit)}"


def _left_after(gain: Trial, losses: Sequence[_Cause]) -> int:
    """Is 1 if a gain is clearly smaller than these losses together, -1 if it is clearly larger, and otherwise 0."""
    trials = [cause.step.trial for cause in losses]
    error = math.sqrt(sum(trial.deviation**2 / len(trial.differences) for trial in (gain, *trials)))
    lost = sum(trial.size for trial in trials)
    return 0 if abs(gain.size + lost) <= max(3 * error, lost / 5) else 1 if gain.size + lost > 0 else -1


class Commits:
    """Goes through the moves in order, keeping the causes that still stand."""

    def __init__(self, code: Code) -> None:
        self._code, self._evidence = code, code.evidence
        self._causes: list[_Cause] = []
        self._gains: list[tuple[Step, int]] = []
        self._asked: list[tuple[Request, list[_Cause]]] = []  # each with the causes that it would explain
        self.effects = [0.0] * len(code.points)  # what the code has done to each point, up being worse
        for move in code.moves:
            self.add(move)

    @property
    def standing(self) -> list[_Cause]:
        """The causes that are neither mended nor accepted, oldest first."""
        return [cause for cause in self._causes if cause.over is None and not self._is_accepted(cause)]

    def _is_accepted(self, cause: _Cause) -> bool:
        name = cause.step.new.commit if cause.step.is_culprit else None
        return bool({name, self._code.points[cause.index].night} & self._evidence.accepted)

    @property
    def requests(self) -> list[Request]:
        return [asked for asked, causes in self._asked if not causes or any(c.over is None for c in causes)]

    def add(self, move: Move) -> None:
        search, steps = self._steps(move)
        causes, before = [], self.effects[move.start]
        # After a force-push, a culprit that was only rebased is neither mended nor new.
        rewritten = search and not all(commit.is_child for commit in search.commits[1:])
        known = (
            {c.step.new.subject for c in self._causes if c.over is None and c.step.is_culprit}
            if rewritten
            else set()
        )
        rebased = [step for step in steps if step.is_culprit and step.new.subject in known]
        for step in steps:
            index = self._first_point(move, step, search)
            self.effects[index:] = [effect + step.trial.size for effect in self.effects[index:]]
            if step in rebased or (rebased and not step.new.is_child):
                continue
            if step.trial.direction > 0 or not move.measured:
                causes.append(_Cause(step, index, search, move.measured, step.old.build))
                self._causes.append(causes[-1])
            elif not self.standing:
                self._gains.append((step, index))
            elif not step.searching:
                self._mend(step, index)
        self.effects[move.end :] = [before + move.trial.size] * (len(self.effects) - move.end)
        if search and search.request:
            self._asked.append((search.request, causes if move.trial.direction > 0 else []))

    def _steps(self, move: Move) -> tuple[Search | None, list[Step]]:
        trial, evidence = move.trial, self._evidence
        ends = Commit(trial.old, trial.old), Commit(trial.new, trial.new)
        if not move.measured:
            return None, [Step(*ends, trial, searching=True)]
        if trial.direction < 0 and not self.standing:
            return None, [Step(*ends, trial, "a gain is not searched")]
        commits = evidence.commits.get((trial.old, trial.new))
        if commits == ():
            return None, [Step(*ends, trial, "there is no git history to search")]
        if commits is None:
            self._asked.append((Request("list", trial.old, trial.new), []))
            return None, [Step(*ends, trial, searching=True)]
        reverts = {c.commit for c in commits for cause in self.standing if c.reverts(cause.step.new)}
        onset = self._code.onset(move)
        likely = [build for build in self._code.builds[onset - 1 : onset + 1] if build]
        search = Search(
            commits,
            self._code.trials,
            reverts | evidence.culprits if trial.direction > 0 else reverts,
            likely,
        )
        return search, search.steps

    def _first_point(self, move: Move, step: Step, search: Search | None) -> int:
        """Returns the first point whose build has the step."""
        is_whole = (step.old.build, step.new.build) == (move.trial.old, move.trial.new)
        if search is None or (is_whole and not step.is_culprit):
            return self._code.onset(move)
        builds = [commit.build for commit in search.commits]
        later = set(builds[builds.index(step.new.build) :])
        return next(i for i in range(move.start + 1, move.end + 1) if self._code.builds[i] in later)

    def _mend(self, gain: Step, index: int) -> None:
        """Works out which causes a gain ends, if any. An accepted one may be what it mends."""
        standing = self.standing
        live = [cause for cause in self._causes[self._causes.index(standing[0]) :] if cause.over is None]
        named = next((cause for cause in live if gain.new.reverts(cause.step.new)), None)
        ended = self._ended_by(gain, live, named)
        if ended is None:
            return
        for cause in ended:
            cause.over = index
        if ended == [named] and named:
            for later in live[live.index(named) + 1 :][:1]:
                later.baseline = named.baseline
        if ended and _left_after(gain.trial, ended) >= 0:
            return
        for cause in [named] if named and not ended else self.standing:
            cause.partly_mended = _name(gain)
        if (
            live == standing[:1]
            and (left := self._code.trials.of(live[0].baseline, gain.new.build)).differences
        ):
            live[0].left = None if ended else left.change

    def _ended_by(self, gain: Step, live: list[_Cause], named: _Cause | None) -> list[_Cause] | None:
        """Returns the causes whose baseline the gain reaches, or else one that it reverts. None while pairs are needed.

        A gain that has the size of two different causes may have mended either, so it ends neither.
        """
        alike = [cause for cause in live if _left_after(gain.trial, [cause]) == 0]
        is_reverted = named in alike

        def explains(causes: list[_Cause]) -> bool:
            return _left_after(gain.trial, causes) == 0 and all(cause in causes for cause in alike)

        for at, cause in enumerate(live):
            is_tried = not at or (not is_reverted and explains(live[at:]))
            if is_tried and (back := self._is_back(cause, gain)) is not False:
                return live[at:] if back else None
        if named and is_reverted and len(live) > 1:
            return [named]
        # Losses that were accepted since are part of the baseline.
        accepted = sum(cause.step.trial.size for cause in live if self._is_accepted(cause))
        if accepted and explains(self.standing):
            back = self._is_back(live[0], gain, accepted)
            return None if back is None else self.standing * back
        return []

    def _is_back(self, cause: _Cause, gain: Step, allowed: float = 0) -> bool | None:
        """Says whether the gain's build is as good as the cause's baseline, less an `allowed` loss.

        None while more pairs are needed.
        """
        if cause.baseline == gain.new.build:
            return True
        trial = self._code.trials.of(cause.baseline, gain.new.build)
        tolerance = max(2 * self._evidence.min_change, _TOLERANCE_DEVIATIONS * trial.deviation)
        left = [difference - allowed for difference in trial.differences]
        odds = log_odds(left, min(tolerance, cause.step.trial.size), trial.deviation)
        if len(left) >= 2 and (abs(odds) >= _BACK or trial.is_spent):
            return odds < 0
        if trial.is_spent:  # the baseline no longer runs, so the steps since are added up
            since = [c.step.trial.size for c in self._causes[self._causes.index(cause) :] if c.over is None]
            return sum(since) + gain.trial.size - allowed < tolerance / 2
        self._asked.append(
            (Request("search", trial.old, trial.new, trial.lacking(tolerance, _BACK)), [cause])
        )
        return None

    def findings(self) -> list[Finding]:
        found = [self._regression(cause) for cause in self._causes]
        for step, index in self._gains:
            lost = next((cause.index for cause in self._causes if cause.index > index), None)
            gain = self._finding(step, index, lost, "pairs of runs, the earlier build against the new one")
            found.append(replace(gain, kind="improvement"))
        return found

    def _finding(self, step: Step, index: int, over: int | None, what: str) -> Finding:
        points = self._code.points
        changed = self._evidence.changes(points[index - 1 : index], points[index : index + 1])
        return Finding(
            "regression",
            points[index],
            points[index - 1],
            f"{len(step.trial.differences)} {what}",
            cause="code",
            changed=changed | {"build": (step.old.commit, step.new.commit)},
            by_experiment=True,
            change=step.trial.change,
            over=None if over is None else points[over].night,
        )

    def _regression(self, cause: _Cause) -> Finding:
        step = cause.step
        what = (
            "pairs of runs, the commit against its parent"
            if step.is_culprit
            else "pairs of runs, the last good build against the new one"
            if cause.measured
            else "nightly pairs of runs against the control"
        )
        culprit = step.new if step.is_culprit else step.suspect
        bisection = Bisection(case="", good=step.old.commit, bad=step.new.commit, conclusion=step.conclusion)
        return replace(
            self._finding(step, cause.index, cause.over, what),
            culprit=culprit and culprit.commit,
            verified=step.is_culprit,
            bisection=cause.search.bisection(step) if cause.search and cause.over is None else bisection,
            change=cause.left or step.trial.change,
            partly_mended=cause.partly_mended,
        )
