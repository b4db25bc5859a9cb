"""Searches a range of commits for the one at fault, and proves it against its parent."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from gpubench_ops.alerts.view import read_bisection
from gpubench_ops.analysis.bisection import CommitMark, Culprit, Probe, next_step
from gpubench_ops.errors import JobFailed
from gpubench_ops.experiments.loop import Experiment, Experimenter, at_commit, is_settled
from gpubench_ops.llama.build.git_mirror import GitMirror
from gpubench_ops.records import Job, Point, Status
from gpubench_ops.records.bisection import Bisection, BisectionStep
from gpubench_ops.records.change import Change, Observation
from gpubench_ops.records.commits import SNAPSHOT_PREFIX
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.tables.alerts import BisectionRow

log = logging.getLogger(__name__)

# A wrong turn costs only time, since the proof would fail. A wrong proof would blame somebody.
_STEP_ALPHA, _PROOF_ALPHA = 0.02, 0.001
_MOST_PAIRS = 60  # as for a night's confirmation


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

    @property
    def half_pct(self) -> float:
        return abs(self.change_pct or 0) / 2

    def verdict(self, change: Change) -> CommitMark | None:
        """Says whether a commit has the symptom, or at least half of it. None while more pairs are needed."""
        if self.status and change.new is not None:
            return "good"
        if change.change_pct is None:
            has_it = change.outcome == "newly failing" and change.new_basis.failure is self.status
            return ("bad" if has_it else "skip") if is_settled(change) else None
        if change.outcome != "undecided":
            return "bad" if change.outcome == "worse" else "good"
        bound = change.low_pct if self.point.better == "higher" else change.high_pct
        if bound is not None and (-bound if self.point.better == "higher" else bound) < self.half_pct:
            return "good"
        return "skip" if change.pairs >= _MOST_PAIRS else None


def trial(
    experimenter: Experimenter,
    symptom: Symptom,
    step: BisectionStep,
    *,
    alpha: float = _STEP_ALPHA,
    save: Callable[[BisectionStep], None] = lambda step: None,
) -> BisectionStep:
    """Measures a commit against another until it has a verdict, going on from the pairs that the step has."""
    if step.verdict:
        return step
    point = symptom.point
    metric = experimenter.config.alerts.metric(point).replace(min_change_pct=symptom.half_pct)
    experiment = Experiment(at_commit(symptom.job, step.against), at_commit(symptom.job, step.commit))
    if not symptom.status:
        experiment.pairs[point] = [
            (Observation(old), Observation(new)) for old, new in step.pairs if old and new
        ]

    def until_verdict(experiment: Experiment) -> list[Point]:
        nonlocal step
        if experiment.results:
            change = experiment.change(point, metric, alpha)
            verdict = symptom.verdict(change)
            step = step.replace(
                pairs=[(old.value or 0, new.value or 0) for old, new in experiment.pairs[point]],
                verdict=verdict,
                outcome=change.outcome,
                change_pct=change.change_pct,
                low_pct=change.low_pct,
                high_pct=change.high_pct,
                reason=change.why_no_value or ("too noisy to tell" if verdict == "skip" else None),
            )
            save(step)
        return [] if step.verdict else [point]

    experimenter.run(experiment, until_verdict)
    return step


class Bisector:
    """Searches one range. It stores its state after every pair, so after OutOfTime it can go on another night."""

    def __init__(
        self,
        experimenter: Experimenter,
        warehouse: Warehouse,
        key: str,
        symptom: Symptom,
        good: str,
        bad: str,
    ) -> None:
        self._experimenter = experimenter
        self._warehouse = warehouse
        self._key = key
        self._symptom = symptom
        with warehouse.reading() as session:
            stored = read_bisection(session, key)
        self.save(stored or Bisection(case=symptom.case, good=good, bad=bad))

    def save(self, state: Bisection) -> None:
        self.state = state
        with self._warehouse.writing() as session:
            session.merge(BisectionRow(id=self._key, document=state.model_dump(mode="json")))

    def conclude(self, conclusion: str) -> None:
        self.save(self.state.replace(conclusion=conclusion))

    def measure(self, commit: str, subject: str | None = None) -> BisectionStep:
        """Measures the commit against the good end."""
        others = [step for step in self.state.steps if step.commit != commit]
        begun = next((step for step in self.state.steps if step.commit == commit), None)
        return trial(
            self._experimenter,
            self._symptom,
            begun or BisectionStep(commit=commit, against=self.state.good, subject=subject),
            save=lambda step: self.save(self.state.replace(steps=(*others, step))),
        )

    def run(self) -> Bisection:
        recipe = self._symptom.job.environment.recipe
        if self.state.done:
            return self.state
        if not recipe or any(end.startswith(SNAPSHOT_PREFIX) for end in (self.state.good, self.state.bad)):
            self.conclude("the source has no git history to search")
            return self.state
        try:
            subjects = {
                r.commit: r.subject for r in GitMirror(recipe.source).between(self.state.good, self.state.bad)
            }
        except JobFailed as failure:
            self.conclude(failure.reason)
            return self.state
        self.save(self.state.replace(commits=len(subjects) - 1))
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
            self.save(self.state.replace(narrowed=(good, bad)))
            outcome = next_step(commits, verdicts)
            if not isinstance(outcome, Probe):
                break
            log.info("Bisecting: %d commits left; trying %s", outcome.remaining, outcome.commit[:12])
            self.measure(outcome.commit, subjects[outcome.commit])
        if isinstance(outcome, Culprit):
            self._prove(outcome, subjects[outcome.commit])
        else:
            self.conclude(f"{len(outcome.commits)} commits; those between cannot be built or measured")

    def _prove(self, suspect: Culprit, subject: str | None) -> None:
        log.info("Bisecting: measuring %s afresh against its parent", suspect.commit[:12])
        proof = self.state.proof or BisectionStep(
            commit=suspect.commit, against=suspect.parent, subject=subject
        )
        trial(
            self._experimenter,
            self._symptom,
            proof,
            alpha=_PROOF_ALPHA,
            save=lambda step: self.save(self.state.replace(proof=step)),
        )
        if not self.state.culprit:
            # The search may have taken a wrong turn, so only the whole range is known.
            self.save(
                self.state.replace(narrowed=None, conclusion="no single commit could be shown to be at fault")
            )
