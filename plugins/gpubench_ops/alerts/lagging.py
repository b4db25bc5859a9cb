"""The `lagging` alert: one for each GPU that is slower than the same GPU in other hosts."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from datetime import date
from typing import NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.evidence import in_family
from gpubench_ops.alerts.lifecycle import STALE, WITHDRAWN, new_member, open_alert, settle
from gpubench_ops.analysis.attribution import cause_of, changed_fields
from gpubench_ops.analysis.lagging import HostHistory, HostStanding, Lag, Loss, like_key
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.records import LOAD_S, NO_GPU, WALL_S, Purpose, content_id
from gpubench_ops.reports.markdown import counted
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.catalogue import read_fingerprints
from gpubench_ops.warehouse.families import family_sizes
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.nights import night_before
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import LAGGING, Alert, AlertMember, Watch
from gpubench_ops.warehouse.tables.facts import AcceptanceRow
from gpubench_ops.warehouse.tables.results import ResultRow, Series

_NIGHTS_READ = 30
_TESTS_AT_A_TIME = 50
_HOSTS_NAMED = 6
_OF_THE_DISK = (LOAD_S.name, WALL_S.name)  # like GPUs need not have like disks
_BACKEND = ResultRow.document["job"]["environment"]["backend"].as_string()
_UNENDED = (
    select(AlertMember)
    .join(Alert)
    .where(Alert.kind == LAGGING, AlertMember.resolved_date.is_(None))
    .where(AlertMember.lapsed.is_distinct_from(WITHDRAWN))
    .order_by(AlertMember.id)
)


class _Found(NamedTuple):
    series: Series
    standing: HostStanding
    lag: Lag | None
    apart: dict[str, list[str]]  # the others' values, and its own


def check_lagging(warehouse: Warehouse, settings: AlertSettings, today: date) -> None:
    with warehouse.reading() as session:
        alerted = {member.series_id for member in session.scalars(_UNENDED)}
        found = {
            one.series.id: one for one in _standings(session, settings) if one.lag or one.series.id in alerted
        }
        session.expunge_all()
    if found or alerted:
        with warehouse.writing() as session:
            _record(session, found, today)


def hosts_ahead(member: AlertMember) -> list[str]:
    return str((member.machine or {}).get("ahead", "")).split() if member.alert.kind == LAGGING else []


def series_ahead(session: Session, alert: Alert, series: Series) -> list[Series]:
    """Returns the same test on the hosts that one of an alert's series is behind."""
    hosts = [host for one in alert.members if one.series_id == series.id for host in hosts_ahead(one)]
    names = ("environment", "variant", "suite", "suite_version", "model", "test", "metric")
    query = select(Series).filter_by(**{name: getattr(series, name) for name in names}, joins_id=None)
    found = session.scalars(query.where(Series.host.in_(hosts)).order_by(Series.host, Series.gpu))
    return [one for one in found if one.params == series.params]


def _shared_tests(session: Session, settings: AlertSettings) -> list[list[Series]]:
    """Returns the series of each speed test that several hosts run."""
    live = Series.nightly, Series.watched, Series.joins_id.is_(None)
    if session.scalar(select(func.count(Series.host.distinct())).where(*live)) in (0, 1):
        return []
    tests: dict[Hashable, list[Series]] = defaultdict(list)
    for one in session.scalars(select(Series).where(*live, Series.metric.not_in(_OF_THE_DISK))):
        tests[one.environment_label, one.suite, one.suite_version, one.model, point_of(one)].append(one)
    return [
        same
        for same in tests.values()
        if len({one.host for one in same}) > 1 and settings.metric(point_of(same[0])).quantity == "speed"
    ]


def _standings(session: Session, settings: AlertSettings) -> Iterator[_Found]:
    if not (tests := _shared_tests(session, settings)):
        return
    tonight = night_before(session) or date.min
    # What is still being looked into may yet be a regression, which tells more.
    undecided = set(session.scalars(select(Watch.series_id).where(Watch.first_bad_date.is_not(None))))
    for start in range(0, len(tests), _TESTS_AT_A_TIME):
        some = tests[start : start + _TESTS_AT_A_TIME]
        histories, fingerprints = _read(session, [one for same in some for one in same], settings)
        for same in some:
            for one in same:
                standing = HostStanding(histories[one.id], [histories[other.id] for other in same], tonight)
                lag = None if one.id in undecided else standing.lag()
                yield _Found(one, standing, lag, _apart(lag, fingerprints) if lag else {})


def _read(
    session: Session, series: Sequence[Series], settings: AlertSettings
) -> tuple[dict[int, HostHistory], dict[str, dict[str, str]]]:
    ids = [one.id for one in series]
    nights = {
        id_: [night for night in history if night.valid and night.purpose == Purpose.NIGHTLY]
        for id_, history in read_histories(session, ids, _NIGHTS_READ).items()
    }
    fingerprints = read_fingerprints(session, (n.fingerprint_id for own in nights.values() for n in own))
    latest = [own[-1].result_id for own in nights.values() if own]
    query = select(ResultRow.id, _BACKEND).where(ResultRow.id.in_(latest))
    backends: dict[str, str] = dict(session.execute(query).all())
    families, losses = family_sizes(session, series, in_family), defaultdict(list)
    told = select(AlertMember).join(Alert).where(Alert.kind == "regression", AlertMember.series_id.in_(ids))
    for member in session.scalars(told.where(AlertMember.lapsed.is_distinct_from(WITHDRAWN))):
        sizes = filter(None, [member.change_pct, member.low_pct, member.high_pct])
        worst = max(sizes, key=abs, default=0)
        losses[member.series_id].append(Loss(member.first_bad_date, member.resolved_date, worst))

    def history(one: Series) -> HostHistory:
        own = nights[one.id]
        keyed = ((n, like_key(fingerprints[n.fingerprint_id], on_gpu=one.gpu != NO_GPU)) for n in own)
        known = [(night, (backends[own[-1].result_id], key)) for night, key in keyed if key]
        metric = settings.metric(point_of(one)).replace(family=families[one.id])
        return HostHistory(one.host, metric, known, losses[one.id])

    return {one.id: history(one) for one in series}, fingerprints


def _apart(lag: Lag, fingerprints: Mapping[str, Mapping[str, str]]) -> dict[str, list[str]]:
    """Returns the fields in which it differs from every host that is ahead of it."""
    latest = [gap.pairs[-1] for gap in lag.ahead]
    each = [changed_fields(*(fingerprints[n.fingerprint_id] for n in (p.other, p.own))) for p in latest]
    return {
        # Libraries are shown as a difference between two lists.
        name: [theirs if name == "libraries" else " or ".join(sorted({one[name][0] for one in each})), ours]
        for name, (theirs, ours) in each[0].items()
        if all(name in one for one in each)
    }


def _record(session: Session, found: Mapping[int, _Found], today: date) -> None:
    members = {member.series_id: member for member in session.scalars(_UNENDED)}
    alerts = {member.alert.signature: member.alert for member in members.values()}
    for series_id, member in members.items():
        _follow(session, member, found.get(series_id or 0))
    # The largest comes last, and so gives the alert its fields.
    lags = [(one, one.lag) for one in found.values() if one.lag]
    for one, lag in sorted(lags, key=lambda both: abs(both[1].change.change_pct or 0)):
        signature = content_id(LAGGING, one.series.host, one.series.gpu)
        if signature not in alerts:
            alerts[signature] = open_alert(session, LAGGING, signature)
        alert = alerts[signature]
        alert.changed, alert.cause = one.apart, cause_of(one.apart)
        member = members.get(one.series.id) or _lagging_member(one.series, lag, today)
        if member.acceptance_id is None:
            _describe(member, lag)
        member.alert = alert
        session.add(member)
    for alert in alerts.values():
        settle(alert, today)


def _follow(session: Session, member: AlertMember, found: _Found | None) -> None:
    """Ends a member, or takes it out of its acceptance. Between lagging and level, it stays as it is."""
    if not (found and found.standing.gaps):
        member.lapsed = STALE
        return
    member.lapsed = None
    if not found.lag and found.standing.is_level():
        if night := found.standing.caught_up():
            member.resolved_date, member.resolution = night, "recovered"
        else:
            member.lapsed = WITHDRAWN
    elif found.lag and member.acceptance_id:
        accepted = session.get_one(AcceptanceRow, member.acceptance_id)
        if found.standing.lag(abs(accepted.change_pct or 0)):
            member.acceptance_id = None


def _lagging_member(series: Series, lag: Lag, today: date) -> AlertMember:
    first = lag.nights[0].own
    return new_member(
        series,
        today,
        **dict.fromkeys(("provisional", "imported", "proven_by_pairs"), False),
        first_bad_date=first.night,
        bad_result_id=first.result_id,
        last_good_date=lag.last_good.night if lag.last_good else None,
        good_result_id=lag.last_good.result_id if lag.last_good else None,
    )


def _describe(member: AlertMember, lag: Lag) -> None:
    for name in ("change_pct", "low_pct", "high_pct"):
        setattr(member, name, getattr(lag.change, name))
    hosts = sorted(gap.other.host for gap in lag.ahead)
    named = ", ".join(hosts[:_HOSTS_NAMED]) + ", ..." * (len(hosts) > _HOSTS_NAMED)
    among = "its only like host" if lag.hosts == 1 else f"{len(hosts)} of {lag.hosts} like hosts"
    member.machine = {"ahead": " ".join(hosts)}
    member.evidence = (
        f"slower than {among} ({named}) on the last {counted(len(lag.nights), 'night')},"
        " with the same build, model and settings"
    )
    if any(pair.untold != pair.ours for pair in lag.nights):
        member.evidence += ", beyond what its regression alerts have told"
