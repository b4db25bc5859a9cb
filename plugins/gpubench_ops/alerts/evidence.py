"""Gathers from the warehouse all that some series' verdicts may rest on."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from sqlalchemy import bindparam, select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.culprits import Proven
from gpubench_ops.alerts.neighbours import environments_spared
from gpubench_ops.analysis.verdict.evidence import Commit, Evidence
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.warehouse.evidence import Measured, fails_beside_a_watched_point, read_measured
from gpubench_ops.warehouse.facts import read_acceptances, read_steps
from gpubench_ops.warehouse.families import family_sizes
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import CommitRange, RevertRow
from gpubench_ops.warehouse.tables.results import Series
from gpubench_ops.warehouse.turns import read_turns

_RANGES, _REVERTS = (
    select(row.__table__).where(row.environment.in_(bindparam("keys"))) for row in (CommitRange, RevertRow)
)


def read_evidence(
    session: Session,
    histories: Sequence[Series],
    settings: AlertSettings,
    culprits: Proven,
) -> dict[int, Evidence]:
    ids, keys = [series.id for series in histories], {"keys": list(set(map(CommitRange.key_of, histories)))}
    ranges: dict[str, dict[tuple[str, str], Sequence[Commit]]] = defaultdict(dict)
    for found in session.execute(_RANGES, keys):
        ranges[found.environment][found.old, found.new] = tuple(Commit(*commit) for commit in found.commits)
    reverts: dict[str, dict[tuple[str, str], str | None]] = defaultdict(dict)
    for row in session.execute(_REVERTS, keys) if ranges else ():
        reverts[row.environment][row.culprit, row.onto] = row.reverted
    measured, fingerprints = read_measured(session, ids)
    turns, more_fingerprints = read_turns(session, histories)
    fingerprints |= more_fingerprints
    steps, acceptances = read_steps(session, ids), read_acceptances(session, ids)
    families = family_sizes(session, histories, in_family)

    def evidence(series: Series) -> Evidence:
        suite = all_suites().get(series.suite)
        return Evidence(
            settings.metric(point_of(series)).replace(
                watched=series.watched, better=series.better, family=families[series.id]
            ),
            fingerprints=fingerprints,
            turns=turns.get(series.id, ()),
            steps=steps[series.id],
            acceptances=acceptances[series.id],
            ranges=ranges[CommitRange.key_of(series)],
            reverts=reverts[CommitRange.key_of(series)],
            culprits=culprits.changes,
            culprits_of_its_case=culprits.in_the_case_of(series),
            standing_failures=culprits.standing_failures,
            spared=partial(environments_spared, session, series),
            runs_old_builds=bool(suite and (suite.needs.programs or suite.runs_projects)),
            thorough=settings.thorough,
            **vars(measured[series.id] if series.watched else _without_echoes(session, measured[series.id])),
        )

    return {series.id: evidence(series) for series in histories}


def in_family(series: Series) -> bool:
    suite = all_suites().get(series.suite)
    return bool(suite and suite.in_family(series.test, series.metric))


def _without_echoes(session: Session, measured: Measured) -> Measured:
    """A point that is not watched, such as the warm-up, leaves a failure to the watched points that share it."""
    failing = {one.night for one in measured.processes if one.failed}
    nights = (night for night in measured.nights if night.night in failing)
    echoes = {
        night.night for night in nights if not night.failed or fails_beside_a_watched_point(session, night)
    }
    measured.processes = [one for one in measured.processes if not (one.failed and one.night in echoes)]
    return measured
