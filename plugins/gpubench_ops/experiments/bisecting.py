"""Searches a range of commits that somebody names, with the same search as an alert's, and no history."""

import logging
from functools import partial

from gpubench_ops.analysis.verdict.failure_search import FailureSearch, Symptom
from gpubench_ops.analysis.verdict.findings import Request
from gpubench_ops.analysis.verdict.search import Search
from gpubench_ops.analysis.verdict.trials import Trials
from gpubench_ops.experiments.builds import at_commit, commits_between
from gpubench_ops.experiments.loop import Experiment, Experimenter
from gpubench_ops.experiments.one_side import folded
from gpubench_ops.records import Job, Point, Purpose
from gpubench_ops.records.bisection import Bisection
from gpubench_ops.records.change import Change
from gpubench_ops.records.commits import short
from gpubench_ops.records.history import BuildPair

log = logging.getLogger(__name__)

_Pairs = list[tuple[BuildPair, int]]  # each with its machine, of which there is one


def bisect(experimenter: Experimenter, ends: Experiment, point: Point, change: Change) -> list[Bisection]:
    """Returns a search for each culprit or range, the worst first. `ends` has shown `change` at this point."""
    job, metric = ends.new.replace(points=[point]), experimenter.config.alerts.metric(point)
    good, bad = (side.revision.commit if side.revision else "" for side in (ends.old, ends.new))
    case = f"{job.environment.label} / {job.model.name} / {point.label}"
    if not (commits := commits_between(job, good, bad)):
        return [
            Bisection(case=case, good=good, bad=bad, conclusion="the source has no git history to search")
        ]
    pairs, turns = _pairs_of(ends, point, (good, bad))
    experiments, ranges = {(good, bad): ends}, {(good, bad): commits}
    min_change = metric.smallest_log(change.old or 0)
    failure = change.new_basis.failure if change.new is None else None
    while True:
        commits = ranges[good, bad]
        trials = Trials(pairs, metric, min_change, turns=turns)
        if failure:
            failing = FailureSearch(
                commits, trials, Symptom(failure, change.new_basis.failures / change.pairs), ranges
            ).run()
            request, found = failing.request, [failing.bisection.replace(case=case)]
        else:
            search = Search(commits, trials, ranges).run()
            losses = sorted(
                (s for s in search.spans if s.trial.direction > 0),
                key=lambda s: (not s.is_culprit, -s.trial.size),
            )
            request, found = search.request, [search.bisection(step, case) for step in losses]
        if request is None:
            return found or [
                Bisection(case=case, good=good, bad=bad, conclusion="more pairs did not bear the change out")
            ]
        if request.aim == "list":
            ranges[request.old, request.new] = commits_between(job, request.old, request.new)
            continue
        built = request.old, request.new
        experimenter.run(Experiment(at_commit(job, request.old), at_commit(job, request.new)), lambda _: ())
        measured = {build for both in experiments for build in both}
        if (shorter := {at: folded(job, own, built, measured) for at, own in ranges.items()}) != ranges:
            ranges = shorter
        else:
            in_turns = not failure and trials.wants_turns(*built, 0)
            more_pairs, more_turns = _measured(
                experimenter, job, request._replace(in_turns=in_turns), experiments
            )
            pairs, turns = pairs + more_pairs, turns + more_turns


def _pairs_of(experiment: Experiment, point: Point, builds: tuple[str, str]) -> tuple[_Pairs, _Pairs]:
    """Returns those of processes, and those in turns."""
    named = partial(BuildPair, experiment.new.night, Purpose.BISECTION, *builds)
    turns = [(named(*pair, method="turns"), 0) for pair in experiment.turns.pairs[point]]
    return [(named(*pair), 0) for pair in experiment.pairs[point]], turns


def _measured(
    experimenter: Experimenter, job: Job, request: Request, experiments: dict[tuple[str, str], Experiment]
) -> tuple[_Pairs, _Pairs]:
    if (builds := (request.old, request.new)) not in experiments:
        log.info("Bisecting: measuring %s against %s", short(request.new), short(request.old))
        experiments[builds] = Experiment.apart(at_commit(job, request.old), at_commit(job, request.new))
    experiment, (point,) = experiments[builds], job.points
    known = len(experiment.pairs[point]), len(experiment.turns.pairs[point])
    experiment.turns.wanted, enough = job.points * request.in_turns, experiment.pairs_run + request.times
    experimenter.run(experiment, lambda _: job.points if experiment.pairs_run < enough else ())
    pairs, turns = _pairs_of(experiment, point, builds)
    return pairs[known[0] :], turns[known[1] :]
