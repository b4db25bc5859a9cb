"""How things stand, in Prometheus's text format: the latest values, the alerts and each host's last night."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from datetime import UTC, date, datetime, time
from itertools import product
from typing import BinaryIO, NamedTuple, get_args

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.lifecycle import ACKNOWLEDGED, LISTED, OPEN
from gpubench_ops.alerts.outbox import undelivered
from gpubench_ops.alerts.view import severity_of
from gpubench_ops.config.alert_settings import Severity
from gpubench_ops.records import Purpose, utc_now
from gpubench_ops.records.history import LONGEST_TURN, Night, latest_possible_night
from gpubench_ops.records.measurement import params_label
from gpubench_ops.warehouse.catalogue import watched_series
from gpubench_ops.warehouse.history import NOT_ATTEMPTS, read_histories
from gpubench_ops.warehouse.nights import IS_WATCHED, read_night
from gpubench_ops.warehouse.tables.alerts import LAGGING, Alert, Watch
from gpubench_ops.warehouse.tables.results import ResultRow, Series

_HELP = {
    "latest_value": "A series' value on its latest night. Absent if that night gave no valid one.",
    "series_failing": "1 if a series failed on its latest night, or else 0.",
    "series_night_timestamp_seconds": "The date of a series' latest night, as midnight UTC.",
    "open_alerts": "Alerts that are open or acknowledged, other than improvements.",
    "alert_info": "1 for each alert that is not known to be over, and each host that it affects.",
    "last_night_timestamp_seconds": "When a host last finished a nightly job. 0 if it never has.",
    "last_night_age_seconds": "The time from then until this export.",
    "last_night_jobs": "The jobs of a host's last night, by outcome.",
    "suspected_series": "Series that look worse, and are not proven so yet.",
    "unanalysed_results": "Watched results that no analysis has looked at, so they have no alerts yet.",
    "undelivered_messages": "Messages that a route has refused.",
}
_PROBLEMS = ("regression", "failure", "missing", "budget", LAGGING)
_NAMES = ("host", "gpu", "environment", "variant", "suite", "model", "test", "metric", "unit", "better")
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})
_BATCH = 300


class Sample(NamedTuple):
    name: str
    value: float
    labels: Mapping[str, object] = {}

    def __str__(self) -> str:
        labels = ",".join(f'{name}="{str(text).translate(_ESCAPES)}"' for name, text in self.labels.items())
        return f"gpubench_{self.name}{labels and f'{{{labels}}}'} {self.value!r}"


def write_metrics(session: Session, stream: BinaryIO, hosts: Collection[str], since: date | None) -> int:
    """Returns the number of samples. `hosts` are listed even if they have no night, or none `since`."""
    samples = [*_values(session, since), *_alerts(session), *_hosts(session, hosts, since), *_doubts(session)]
    for name, meaning in _HELP.items():
        if lines := [str(sample) for sample in samples if sample.name == name]:
            head = [f"# HELP gpubench_{name} {meaning}", f"# TYPE gpubench_{name} gauge"]
            stream.write("\n".join([*head, *lines, ""]).encode())
    return len(samples)


def _latest_nights(session: Session, since: date | None) -> list[tuple[Series, Night]]:
    """Oldest first. By default, it leaves out the series that their host has stopped measuring."""
    heads = [series for series, _ in watched_series(session)]
    found = []
    for start in range(0, len(heads), _BATCH):
        batch = heads[start : start + _BATCH]
        histories = read_histories(session, [series.id for series in batch], latest=1)
        found += [(series, histories[series.id][-1]) for series in batch if histories[series.id]]
    found.sort(key=lambda one: (one[1].night, one[0].id))
    last = {series.host: night.night for series, night in found}
    return [(s, night) for s, night in found if night.night >= (since or last[s.host] - LONGEST_TURN)]


def _values(session: Session, since: date | None) -> Iterator[Sample]:
    # A collector refuses two samples with the same labels, as a suite's old and new version would give.
    latest = {
        (*(getattr(series, name) for name in _NAMES), params_label(series.params)): night
        for series, night in _latest_nights(session, since)
    }
    for names, night in sorted(latest.items()):
        labels = dict(zip((*_NAMES, "params"), names, strict=True))
        if night.valid and night.value is not None:
            yield Sample("latest_value", night.value, labels)
        yield Sample("series_failing", int(night.failed), labels)
        midnight = datetime.combine(night.night, time(), UTC)
        yield Sample("series_night_timestamp_seconds", int(midnight.timestamp()), labels)


def _alerts(session: Session) -> Iterator[Sample]:
    counts: Counter[tuple[str, str]] = Counter(dict.fromkeys(product(_PROBLEMS, get_args(Severity)[:2]), 0))
    for alert in session.scalars(select(Alert).where(Alert.state.in_(LISTED)).order_by(Alert.id)):
        severity = severity_of(alert)
        if alert.state in (OPEN, ACKNOWLEDGED) and alert.kind != "improvement":
            counts[alert.kind, severity] += 1
        labels = {name: getattr(alert, name) or "" for name in ("id", "kind", "state", "cause", "culprit")}
        members = [member for member in alert.members if member.is_open] or alert.members
        for host in sorted({member.host for member in members}):
            yield Sample("alert_info", 1, labels | {"severity": severity, "host": host})
    for (kind, level), count in counts.items():
        yield Sample("open_alerts", count, {"kind": kind, "severity": level})


def _hosts(session: Session, configured: Collection[str], since: date | None) -> Iterator[Sample]:
    row = ResultRow
    query = select(row.host, func.max(row.night), func.max(row.finished_at)).where(
        row.purpose == Purpose.NIGHTLY.value,
        row.status.not_in(NOT_ATTEMPTS),
        row.night <= latest_possible_night(),
    )
    last = {host: (night, finished) for host, night, finished in session.execute(query.group_by(row.host))}
    hosts = {*configured, *(host for host, (night, _) in last.items() if night >= (since or date.min))}
    outcomes = {night: read_night(session, night) for night in {last[h][0] for h in hosts if h in last}}
    for host in sorted(hosts):
        ended = int(last[host][1].timestamp()) if host in last else 0
        yield Sample("last_night_timestamp_seconds", ended, {"host": host})
        yield Sample("last_night_age_seconds", int(utc_now().timestamp()) - ended, {"host": host})
        if host in last:
            night = outcomes[last[host][0]]
            jobs = {
                "ok": [result.host for result in night.succeeded],
                "failed": [result.host for result in night.failed],
                "deferred": [absent.job.host for absent in night.deferred],
                "missing": [absent.job.host for absent in night.missing],
            }
            for outcome, their_hosts in jobs.items():
                yield Sample("last_night_jobs", their_hosts.count(host), {"host": host, "outcome": outcome})


def _doubts(session: Session) -> Iterator[Sample]:
    """With any of these, no open alert does not mean that all is well."""
    for name, query in {
        "suspected_series": select(func.count(Watch.first_bad_date)),
        "unanalysed_results": select(func.count()).where(~ResultRow.analysed, IS_WATCHED),
    }.items():
        yield Sample(name, session.scalar(query) or 0)
    yield Sample("undelivered_messages", len(undelivered(session)))
