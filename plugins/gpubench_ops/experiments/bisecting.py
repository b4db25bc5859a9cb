"""Searches a range of commits for the one at fault, and proves it against its parent."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from gpubench_ops.alerts.view import read_bisection
from gpubench_ops.analysis.bisection import Culprit, Probe, next_step
from gpubench_ops.analysis.paired import paired_verdict
from gpubench_ops.errors import JobFailed
from gpubench_ops.experiments.rerunning import Reading, Rerunner
from gpubench_ops.llama.build.git_mirror import GitMirror
from gpubench_ops.records import Job, Point, Status
from gpubench_ops.records.bisection import Bisection, BisectionStep
from gpubench_ops.records.commits import SNAPSHOT_PREFIX
from gpubench_ops.warehouse.tables.alerts import BisectionRow

log = logging.getLogger(__name__)

# A wrong turn costs only time, since the proof would fail. A wrong proof would blame somebody.
_STEP_ALPHA, _PROOF_ALPHA = 0.02, 0.001
_MOST_PAIRS = 60
_MOST_BROKEN_PAIRS = 3


@dataclass(frozen=True)
class Symptom:
    """What a bad commit does: moves the point by about `change_pct`, or ends with `status`."""

    job: Job
    point: Point
    change_pct: float | None = None
    status: Status | None = None

    @property
    def case(self) -> str:
        return f"{self.job.environment.label} / {self.job.model.name} / {self.point.label}"


def trial(
    rerunner: Rerunner, symptom: Symptom, step: BisectionStep, alpha: float = _STEP_ALPHA
) -> Iterator[BisectionStep]:
    """Yields the step after each pair, the last time with its verdict."""
    broken = 0
    while step.verdict is None:
        old, new = rerunner.pair(symptom.job, [symptom.point], step.against, step.commit)
        values = old.values.get(symptom.point), new.values.get(symptom.point)
        if symptom.status:
            step = _judge_failure(step, symptom, old, new)
        elif values[0] is not None and values[1] is not None:
            step = _judge_pairs(step.replace(pairs=(*step.pairs, values)), symptom, alpha)
        else:
            broken += 1
            lacking = old if values[0] is None else new
            if broken >= _MOST_BROKEN_PAIRS or lacking.status is Status.BUILD_FAILED:
                step = step.replace(verdict="skip", reason=_why(lacking))
        yield step


def _why(reading: Reading) -> str:
    return f"{reading.status.value}: {reading.detail}" if reading.detail else "it gave no valid value"


def _judge_pairs(step: BisectionStep, symptom: Symptom, alpha: float) -> BisectionStep:
    """A commit is bad if it has at least half of the change."""
    half = abs(symptom.change_pct or 0) / 2
    found = paired_verdict(step.pairs, better=symptom.point.better, min_change_pct=half, alpha=alpha)
    verdict = {"worse": "bad", "same": "good", "better": "good"}.get(found.outcome)
    if verdict is None and found.low_pct is not None and found.high_pct is not None:
        worst = -found.low_pct if symptom.point.better == "higher" else found.high_pct
        verdict = "good" if worst < half else None
    sizes = {"change_pct": found.change_pct, "low_pct": found.low_pct, "high_pct": found.high_pct}
    if verdict is None and len(step.pairs) >= _MOST_PAIRS:
        return step.replace(**sizes, verdict="skip", reason="too noisy to tell")
    return step.replace(**sizes, verdict=verdict)


def _judge_failure(step: BisectionStep, symptom: Symptom, old: Reading, new: Reading) -> BisectionStep:
    """Runs also fail by chance, so a commit is bad once it has failed three times beside a good run."""
    old_ran, new_ran = symptom.point in old.values, symptom.point in new.values
    if new_ran:
        return step.replace(verdict="good")
    if new.status is not symptom.status:
        return step.replace(verdict="skip", reason=_why(new))
    pairs = (*step.pairs, (float(old_ran), 0.0))
    good_runs = sum(ran for ran, _ in pairs)
    if good_runs >= _MOST_BROKEN_PAIRS:
        return step.replace(pairs=pairs, verdict="bad")
    if len(pairs) - good_runs >= 2:
        return step.replace(pairs=pairs, verdict="skip", reason=f"the older build fails too ({_why(old)})")
    return step.replace(pairs=pairs)


class Bisector:
    """Its state is stored after every pair, so `run` may raise OutOfTime and go on another night."""

    def __init__(self, rerunner: Rerunner, bisection_id: str, symptom: Symptom, good: str, bad: str) -> None:
        self._rerunner = rerunner
        self._id = bisection_id
        self._symptom = symptom
        with rerunner.warehouse.reading() as session:
            self.state = read_bisection(session, bisection_id) or Bisection(
                case=symptom.case, good=good, bad=bad
            )
        self.save()

    def save(self, **changes: object) -> None:
        self.state = self.state.replace(**changes)
        with self._rerunner.warehouse.writing() as session:
            session.merge(BisectionRow(id=self._id, document=self.state.model_dump(mode="json")))

    def measure(self, commit: str, subject: str | None = None) -> BisectionStep:
        """The commit against the good end."""
        others = [step for step in self.state.steps if step.commit != commit]
        begun = next((step for step in self.state.steps if step.commit == commit), None)
        step = begun or BisectionStep(commit=commit, against=self.state.good, subject=subject)
        for step in trial(self._rerunner, self._symptom, step):  # noqa: B020
            self.save(steps=(*others, step))
        return step

    def run(self) -> Bisection:
        recipe = self._symptom.job.environment.recipe
        if self.state.done:
            return self.state
        if not recipe or any(end.startswith(SNAPSHOT_PREFIX) for end in (self.state.good, self.state.bad)):
            self.save(conclusion="the source has no git history to search")
            return self.state
        try:
            subjects = {
                r.commit: r.subject for r in GitMirror(recipe.source).between(self.state.good, self.state.bad)
            }
        except JobFailed as failure:
            self.save(conclusion=failure.reason)
            return self.state
        self.save(commits=len(subjects) - 1)
        self._search(subjects)
        return self.state

    def _search(self, subjects: dict[str, str | None]) -> None:
        commits = list(subjects)
        while True:
            verdicts = {step.commit: step.verdict for step in self.state.steps if step.verdict}
            good = next(
                (commit for commit in reversed(commits) if verdicts.get(commit) == "good"), commits[0]
            )
            bad = next((c for c in commits[commits.index(good) :] if verdicts.get(c) == "bad"), commits[-1])
            self.save(narrowed=(good, bad))
            outcome = next_step(commits, verdicts)
            if not isinstance(outcome, Probe):
                break
            log.info("Bisecting: %d commits left; trying %s", outcome.remaining, outcome.commit[:12])
            self.measure(outcome.commit, subjects[outcome.commit])
        if isinstance(outcome, Culprit):
            self._prove(outcome, subjects[outcome.commit])
        else:
            self.save(conclusion=f"{len(outcome.commits)} commits; those between cannot be built or measured")

    def _prove(self, suspect: Culprit, subject: str | None) -> None:
        log.info("Bisecting: measuring %s afresh against its parent", suspect.commit[:12])
        proof = self.state.proof or BisectionStep(
            commit=suspect.commit, against=suspect.parent, subject=subject
        )
        for step in trial(self._rerunner, self._symptom, proof, _PROOF_ALPHA):
            self.save(proof=step)
        if not self.state.culprit:
            # The search may have taken a wrong turn, so only the whole range is known.
            self.save(narrowed=None, conclusion="no single commit could be shown to be at fault")
