"""Runs a nightly job in pairs with its control, until no point looks changed or three pairs are spent."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from gpubench_ops.analysis.agreement import NOISY_PAIR
from gpubench_ops.analysis.scale import log_ratio, worse_sign
from gpubench_ops.analysis.screen import MOST_NIGHTLY_PAIRS, looks_changed
from gpubench_ops.errors import JobFailed
from gpubench_ops.experiments.loop import Experiment, OutOfTime, pair_in_turns, run_pairs
from gpubench_ops.experiments.turns import SERVER
from gpubench_ops.night.host_state import read_host_state
from gpubench_ops.night.running import check_time_left, refused, run_job
from gpubench_ops.night.same_programs import with_control_if_changed
from gpubench_ops.records import Job, Point, Purpose, Result, Status, content_id, new_id, utc_now
from gpubench_ops.records.control import Expectation
from gpubench_ops.runner.pooling import Pool
from gpubench_ops.runner.registry import metric_of

_CRASHES_TRIED = 2  # as for a job without a control: once more


def run_planned(job: Job, folder: Path, *, idle_wait_s: float = 0) -> list[Result]:
    """Runs a planned job, with its control if it has one. Returns the results of tonight's build."""
    job = with_control_if_changed(job)
    control = job.control
    if control is None or read_host_state(job.host).is_old_night(job.night):
        return run_job(job, folder, idle_wait_s=idle_wait_s)
    try:
        check_time_left(job)
    except JobFailed as refusal:
        return [refused(job, folder, refusal)]
    expected = dict(control.expectations)
    new = job.replace(control=None, expected_s=None, repeats=1)
    old = new.replace(
        id=job.control_id,
        purpose=Purpose.CONTROL,
        revision=control.revision,
        kept=None if control.revision else control.build,
        points=list(expected),
        warm_up=False,
    )
    results: list[Result] = []
    pool = Pool(job, folder)

    def process(one: Job) -> Result:
        is_tonights = one.id == job.id
        attempts = run_job(
            one.replace(warm_up=is_tonights and not results), folder, idle_wait_s=idle_wait_s, retry=False
        )
        results.extend(attempts if is_tonights else attempts[1:])
        if attempts[0].status in (Status.DEFERRED, Status.CANCELLED):
            if not any(result.job.id == job.id for result in results):
                results.append(refused(job, folder, JobFailed(attempts[0].status, attempts[0].detail or "")))
            raise OutOfTime(attempts[0].detail)
        if is_tonights:
            pool.add(attempts[0])
        return attempts[0]

    def until_unchanged(experiment: Experiment) -> list[Point]:
        if not experiment.pairs_run:
            return list(job.points)
        if job.deadline and utc_now() + _duration(experiment.results[-1]) > job.deadline:
            return []  # half a pair tells nothing, and the re-runs can use its time
        if SERVER in job.environment.programs:  # both builds have it, so none is needed
            experiment.turns.wanted = [
                point
                for point, usual in expected.items()
                if usual.noise > NOISY_PAIR and len(experiment.pairs[point]) >= _fewest(point, usual, job)
            ]
        return [point for point, usual in expected.items() if _wants_a_pair(experiment, point, usual, job)]

    def both_loaded(jobs: Sequence[Job]) -> list[Result]:
        """Neither side's turns are a value of the night."""
        apart = [one.replace(id=new_id(), purpose=Purpose.CONTROL) for one in jobs]
        return pair_in_turns(apart, folder, idle_wait_s)

    with suppress(OutOfTime):
        run_pairs(
            Experiment(old, new, id=content_id(job.id, pool.id), builds=(control.build, None)),
            until_unchanged,
            process,
            both_loaded=both_loaded,
        )
    return [*results, *filter(None, [pool.write()])]


def _duration(pair: tuple[Result, Result]) -> timedelta:
    """Goes by the quicker side, since the other may have had the warm-up."""
    return 2 * min(result.finished_at - result.started_at for result in pair)


def _fewest(point: Point, expected: Expectation, job: Job) -> int:
    """`repeats` counts the processes of both sides."""
    return 1 if metric_of(point).repeats_exactly else max(expected.fewest_pairs, job.repeats // 2)


def _wants_a_pair(experiment: Experiment, point: Point, expected: Expectation, job: Job) -> bool:
    pairs, turns = experiment.pairs[point], experiment.turns.pairs[point]
    if len(pairs) + len(turns) < experiment.pairs_run:
        return False
    old, new = pairs[-1]
    if old.value is None or new.value is None:
        has_crashed = Status.CRASHED in (old.failure, new.failure) and point not in job.known_failures
        return has_crashed and len(pairs) < _CRASHES_TRIED
    if metric_of(point).has_limit:
        return False
    if len(pairs) < _fewest(point, expected, job):
        return True
    values = ((a.value, b.value) for a, b in (turns if turns and experiment.takes_turns(point) else pairs))
    differences = [
        worse_sign(point.better) * log_ratio(a, b) for a, b in values if a is not None and b is not None
    ]
    return experiment.pairs_run < MOST_NIGHTLY_PAIRS and looks_changed(differences, expected)
