"""Turns the code's moves into findings: which commits are at fault, and which of them have been mended."""

import math
from dataclasses import dataclass, replace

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
    return f"llama.cpp {short(step.old.commit)}..{short(step.new.commit)}"


def _same_size(gain: Trial, loss: Trial) -> bool:
    error = math.sqrt(sum(trial.deviation**2 / len(trial.differences) for trial in (gain, loss)))
    return abs(gain.size + loss.size) <= max(3 * error, loss.size / 5)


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
            if step.trial.direction > 0:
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
        """Works out which of the standing causes a gain ends, if any."""
        standing = self.standing
        named = next((cause for cause in standing if gain.new.reverts(cause.step.new)), None)
        alike = [cause for cause in standing if _same_size(gain.trial, cause.step.trial)]
        whole = self._is_back(standing[0], gain)
        if whole is None:
            return
        if whole:
            for cause in standing:
                cause.over = index
            return
        # Others stand between the first cause and its baseline, so only a revert or the latest cause can end.
        shielded = [c for c in self._causes if c.over is None and c.index >= standing[0].index] != standing[
            :1
        ]
        matched = named or (alike[0] if alike == standing[-1:] else None)
        if shielded and matched and matched in alike:
            is_latest = matched is [c for c in self._causes if c.over is None][-1]
            back = self._is_back(matched, gain) if is_latest and not named else True
            if back is None:
                return
            if back:
                matched.over = index
                for later in standing[standing.index(matched) + 1 :][:1]:
                    later.baseline = matched.baseline
                return
        for cause in [named] if named else standing:
            cause.partly_mended = _name(gain)
        if not shielded and (left := self._code.trials.of(standing[0].baseline, gain.new.build)).differences:
            standing[0].left = left.change

    def _is_back(self, cause: _Cause, gain: Step) -> bool | None:
        """Says whether the gain's build is as good as the cause's baseline. None while more pairs are needed."""
        if cause.baseline == gain.new.build:
            return True
        trial = self._code.trials.of(cause.baseline, gain.new.build)
        tolerance = max(2 * self._evidence.min_change, _TOLERANCE_DEVIATIONS * trial.deviation)
        odds = trial.log_odds(min(tolerance, cause.step.trial.size))
        if len(trial.differences) >= 2 and (abs(odds) >= _BACK or trial.is_spent):
            return odds < 0
        if trial.is_spent:  # the baseline no longer runs, so the steps since are added up
            since = [c.step.trial.size for c in self._causes[self._causes.index(cause) :] if c.over is None]
            return sum(since) + gain.trial.size < tolerance / 2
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
