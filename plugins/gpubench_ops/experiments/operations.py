"""Explains a model's loss of speed by its operations, and searches for the commit on one that carries the loss."""

import logging
from collections import Counter
from collections.abc import Iterator
from datetime import timedelta
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.kernels import operation_profiles, operations_experiment
from gpubench_ops.alerts.lifecycle import active_alerts, standing
from gpubench_ops.alerts.view import bisection_of
from gpubench_ops.analysis.kernels import Profile, SlowedKernel, slowed_kernels
from gpubench_ops.analysis.verdict.evidence import Commit
from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.experiments.bisecting import bisect
from gpubench_ops.experiments.builds import sides_of
from gpubench_ops.experiments.listing import listings
from gpubench_ops.experiments.loop import Experiment, Experimenter
from gpubench_ops.experiments.stored_jobs import job_of
from gpubench_ops.llama.logs.bench_row import bench_test_sizes
from gpubench_ops.llama.memory_sizes import padded
from gpubench_ops.records import TOKENS_PER_S, Job, Point, Purpose
from gpubench_ops.records.facts import ListedFacts, ProfileFacts
from gpubench_ops.suites.ops.rows import op_of
from gpubench_ops.suites.ops.settings import MOST_CASES, OP_US, OpsSettings
from gpubench_ops.suites.ops.suite import SUITE, case_of
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.facts import read_steps
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember, CommitRange
from gpubench_ops.warehouse.tables.results import MeasurementRow, Series

log = logging.getLogger(__name__)

_WITHOUT_A_PROFILER = ("cuda", "hip")
_NEWS = timedelta(days=7)  # an alert that could not be explained by then is left as it is
# The rest are round numbers. Shares are of the time that the model lost.
_WORTH_MORE_PAIRS, _CARRIES = 0.05, 0.5
_MOST_FOLLOWED = 6
_FEWEST_PAIRS, _MOST_PAIRS = 3, 8
_WORTH_A_GUIDE = 4  # commits; with fewer, the proof is most of the search


class _Loss(NamedTuple):
    series: Series
    job: Job  # of the suite `ops`, on the series' model and graph
    builds: tuple[str, str]
    added_us: float  # to one run of the graph


def _builds(alert: Alert) -> tuple[str, str] | None:
    bisection = bisection_of(alert)
    if bisection and bisection.culprit:
        return bisection.culprit.against, bisection.culprit.commit
    return (builds[0], builds[1]) if (builds := alert.changed.get("build")) else None


def _graph_of(series: Series) -> tuple[OpsSettings, int] | None:
    """Returns the graph that a llama-bench test runs, and that graph's tokens."""
    try:
        prompt, generated, depth = bench_test_sizes(series.test)
    except InputError:
        return None
    ubatch = min(int(series.params.get("n_ubatch", 512)), prompt or 512)
    settings = OpsSettings(
        cases=MOST_CASES,
        graphs=["prompt" if prompt else "generation"],
        ubatch=ubatch,
        context=padded(depth + prompt + generated),
        flash_attn=bool(series.params.get("flash_attn", 1)),
        **{name: series.params[name] for name in ("type_k", "type_v") if name in series.params},
    )
    return None if prompt and generated else (settings, ubatch if prompt else 1)


def _profiles(experiment: Experiment) -> list[tuple[Profile, Profile]]:
    sides = (
        [next(iter(ProfileFacts.of(one).profiles.values()), {}) for one in pair]
        for pair in experiment.results
    )
    return [(old, new) for old, new in sides if old and new]


class Explainer:
    """Its methods raise OutOfTime. A model whose operations cannot be run goes without."""

    def __init__(self, experimenter: Experimenter, warehouse: Warehouse) -> None:
        self._experimenter, self._warehouse = experimenter, warehouse
        self._leads: dict[int, tuple[str, str] | None] = {}  # by series
        self._followed: Counter[int] = Counter()

    def explain(self, host: str, gpu: str) -> None:
        """Times the operations of each new regression's worst series, on the two builds that its alert names."""
        with self._warehouse.reading() as session:
            alerts = [alert for alert in active_alerts(session) if alert.kind == "regression"]
            losses = [next(self._losses(session, alert, host, gpu), None) for alert in alerts]
        for loss in filter(None, losses):
            self._time_operations(loss)

    def lead(self, series: Series) -> tuple[str, str] | None:
        """Returns the commit that slowed the operation which carries a series' loss, after its parent.

        It is only a lead, to be paired on the series itself. It is given until that has proved it, or will not.
        """
        if series.id not in self._leads:
            with self._warehouse.reading() as session:
                members = session.scalars(select(AlertMember).filter_by(series_id=series.id, verified=False))
                member = next((m for m in members if m.stands and m.alert.kind == "regression"), None)
                if not member or member.alert.culprit:  # another series' culprit is tried first
                    return None
                loss = self._loss(session, member)
            self._leads[series.id] = self._search(loss) if loss else None
        if (builds := self._leads[series.id]) and self._followed[series.id] < _MOST_PAIRS:
            self._followed[series.id] += 1
            with self._warehouse.reading() as session:
                proven = [
                    (step.old_build, step.new_build) for step in read_steps(session, [series.id])[series.id]
                ]
            return None if builds in proven else builds
        return None

    def _losses(self, session: Session, alert: Alert, host: str, gpu: str) -> Iterator[_Loss]:
        members = [
            m for m in standing(alert) if (m.host, m.gpu) == (host, gpu) and (m.verified or not alert.culprit)
        ]
        if (builds := _builds(alert)) and operation_profiles(session, alert.members, builds):
            return
        for member in sorted(members, key=lambda one: one.change_pct or 0):
            if (loss := self._loss(session, member)) and loss.job.night - member.alerted_date < _NEWS:
                yield loss

    def _loss(self, session: Session, member: AlertMember) -> _Loss | None:
        config, builds = self._experimenter.config, _builds(member.alert)
        if member.metric != TOKENS_PER_S.name or not (
            member.proven_by_pairs and member.bad_result_id and builds
        ):
            return None
        series = session.get_one(Series, member.series_id)
        query = select(MeasurementRow.value).filter_by(result_id=member.bad_result_id, series_id=series.id)
        speed, graph = session.scalar(query), _graph_of(series)
        try:
            job = job_of(session, config, member.bad_result_id)
        except JobFailed:
            return None
        is_wanted = job.environment.backend in _WITHOUT_A_PROFILER or SUITE.name in config.suites
        if not (is_wanted and job.model.path and speed and graph and member.change_pct):
            return None
        programs = sorted({*job.environment.programs, *SUITE.needs.programs})
        job = job.replace(
            suite=SUITE.name,
            suite_version=SUITE.version,
            purpose=Purpose.CONFIRMATION,
            environment=job.environment.replace(programs=programs),
            settings=graph[0].model_dump(mode="json"),
            part="",
            flags={},
            points=(),
            pinned=False,
            expected_mib=None,
        )
        return _Loss(series, job, builds, 1e6 * graph[1] / speed * -member.change_pct / 100)

    def _time_operations(self, loss: _Loss) -> Experiment:
        """Pairs every operation once, and then those that may matter until they tell."""
        id_ = operations_experiment(loss.series.id, loss.builds)
        experiment = Experiment(*sides_of(loss.job, *loss.builds), id=id_, builds=loss.builds)
        results = listings(self._experimenter, experiment)
        if failed := next((one for one in results if one.status.is_failure), None):
            log.info("The operations of %s cannot be timed: %s", loss.job.model.name, failed.detail)
            return experiment
        listed = (point for one in results for point in ListedFacts.of(one).listed)
        points = [point for point in dict.fromkeys(listed) if point.metric == OP_US.name]
        experiment.old, experiment.new = (
            job.replace(points=points) for job in (experiment.old, experiment.new)
        )

        def until_told(experiment: Experiment) -> list[Point]:
            profiles = _profiles(experiment)
            if not profiles or experiment.pairs_run >= _MOST_PAIRS:
                return [] if experiment.pairs_run else points
            # An operation goes on while every pair has it slower. One that is gone offsets those that are new.
            gone = profiles[0][0].keys() - profiles[0][1].keys()
            added = {
                name: min(new.get(name, 0) - old.get(name, 0) for old, new in profiles)
                for name in profiles[0][1]
            }
            heavy = [name for name in added if added[name] > _WORTH_MORE_PAIRS * loss.added_us]
            followed = sorted(heavy, key=lambda name: -added[name])[:_MOST_FOLLOWED]
            told = (
                {kernel.name for kernel in slowed_kernels(profiles)}
                if len(profiles) >= _FEWEST_PAIRS
                else set()
            )
            return (
                []
                if told >= set(followed)
                else [OP_US.at(n) for n in dict.fromkeys(map(case_of, [*followed, *gone]))]
            )

        self._experimenter.run(experiment, until_told)
        return experiment

    def _search(self, loss: _Loss) -> tuple[str, str] | None:
        with self._warehouse.reading() as session:
            row = session.get(CommitRange, (CommitRange.key_of(loss.series), *loss.builds))
            commits = [Commit(*commit) for commit in row.commits] if row else []
        if len(commits) <= _WORTH_A_GUIDE:
            return None
        ends = self._time_operations(loss)
        carrier = _carrier(slowed_kernels(_profiles(ends)), loss.added_us)
        if not (carrier and carrier.change and ends.old.revision and ends.new.revision):
            return None
        log.info("%s carries the loss of %s, so the search runs on it", carrier.name, loss.series.test_label)
        ends.new = ends.new.replace(purpose=Purpose.BISECTION)
        found = bisect(self._experimenter, ends, OP_US.at(case_of(carrier.name)), carrier.change)
        if not (culprit := found[0].culprit):
            return None
        # In the series' own range, a commit may run as another that builds the same programs.
        old, new = (
            next((one.build for one in commits if one.is_at(c)), c) for c in (culprit.against, culprit.commit)
        )
        return (old, new) if old != new else None


def _carrier(slowed: list[SlowedKernel], lost_us: float) -> SlowedKernel | None:
    """Returns the shape that lost most, if all shapes of its operation together carry the model's loss."""
    op = slowed and op_of(case_of(slowed[0].name))
    carried = sum(kernel.added_us for kernel in slowed if op_of(case_of(kernel.name)) == op)
    return slowed[0] if slowed and carried >= _CARRIES * lost_us else None
