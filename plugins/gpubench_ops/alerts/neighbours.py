"""What the other environments on a host, and the other presets, did when one series changed."""

from collections.abc import Collection, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.scale import percent_change
from gpubench_ops.analysis.verdict.evidence import Evidence
from gpubench_ops.analysis.verdict.moves import PATIENCE
from gpubench_ops.analysis.verdict.timeline import timeline_of
from gpubench_ops.llama.settings import default_of
from gpubench_ops.records.commits import same_commit
from gpubench_ops.records.measurement import params_label
from gpubench_ops.runner.registry import metric_of
from gpubench_ops.warehouse.evidence import read_measured
from gpubench_ops.warehouse.observations import observe_histories
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import AlertMember
from gpubench_ops.warehouse.tables.results import Series


def _same_test(session: Session, own: Series) -> Sequence[Series]:
    """Returns the host's other series of the same model, test and metric."""
    query = select(Series).filter_by(
        host=own.host, suite=own.suite, model=own.model, test=own.test, metric=own.metric
    )
    return session.scalars(query.where(Series.joins_id.is_(None), Series.id != own.id)).all()


def environments_spared(
    session: Session, own: Series, builds: tuple[str, str], change_pct: float | None
) -> list[str]:
    """Returns the other environments in which two builds made less than half of a change, or did not fail."""
    others = {
        series.id: series.environment_label
        for series in _same_test(session, own)
        if series.params == own.params
    }
    spared = set()
    for id_, nights in observe_histories(session, others).items() if others else ():
        olds, news = (
            [one.value for one in nights if one.value is not None and same_commit(one.build or "", build)]
            for build in builds
        )
        if news and (not change_pct or (olds and percent_change(olds[-1], news[0]) / change_pct < 0.5)):
            spared.add(others[id_])
    return sorted(spared)


def _is_same(evidence: Evidence, lead: AlertMember) -> bool:
    """Tells whether the pairs of a control from before the lead's change, with builds from after it, are `same`."""
    timeline = timeline_of(evidence)
    first = timeline.index(lead.first_bad_date)
    end = min(
        first + PATIENCE, timeline.index(lead.resolved_date) if lead.resolved_date else timeline.last + 1
    )
    trials = list(dict.fromkeys(filter(None, map(timeline.against_control, range(first, end)))))
    if not trials or trials[0].old not in timeline.builds[:first]:
        return False
    alike = [trial for trial in trials if (trial.old, trial.machine) == (trials[0].old, trials[0].machine)]
    return timeline.trials.pooled(alike).change.outcome == "same"


def did_not_move(
    session: Session, lead: AlertMember, moved: Collection[int | None]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the other environments, and the other settings in its own, that pairs show a commit to have spared."""
    own = session.get_one(Series, lead.series_id)
    if not lead.proven_by_pairs:
        return (), ()
    others = [series for series in _same_test(session, own) if series.nightly and series.id not in moved]
    place = own.gpu, own.environment_label
    elsewhere = [s for s in others if s.params == own.params and (s.gpu, s.environment_label) != place]
    beside = [s for s in others if s.params != own.params and (s.gpu, s.environment_label) == place]
    if not (elsewhere or beside):
        return (), ()
    measured, fingerprints = read_measured(session, [series.id for series in (*elsewhere, *beside)])

    def unmoved(series: Series) -> bool:
        metric = metric_of(point_of(series))
        return _is_same(Evidence(metric, fingerprints=fingerprints, **vars(measured[series.id])), lead)

    environments = {series.environment_label for series in filter(unmoved, elsewhere)}
    settings = {_differing_settings(series, own) for series in filter(unmoved, beside)}
    return tuple(sorted(environments)), tuple(sorted(settings))


def _differing_settings(series: Series, own: Series) -> str:
    names = (name for name in own.params | series.params if own.params.get(name) != series.params.get(name))
    return params_label({name: series.params.get(name, default_of(name)) for name in names})
