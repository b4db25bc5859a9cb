"""What the Last night page shows, in Airflow and as a static file."""

from collections.abc import Callable, Iterable, Sequence
from datetime import date
from typing import Any, NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.lifecycle import ACKNOWLEDGED, LISTED, OPEN, STALE
from gpubench_ops.alerts.outbox import undelivered
from gpubench_ops.alerts.view import AlertView, severity_of, view_alert, view_suspects
from gpubench_ops.analysis.change import ALPHA, change_between
from gpubench_ops.analysis.noise import night_noise
from gpubench_ops.records import TOKENS_PER_S, Metric, Point, utc_now
from gpubench_ops.records.change import Change
from gpubench_ops.warehouse.catalogue import series_by_id
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.nights import (
    Move,
    NightOutcome,
    night_after,
    night_before,
    read_moves,
    read_night,
)
from gpubench_ops.warehouse.observations import observe_histories
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import Alert
from gpubench_ops.warehouse.tables.results import Series

_ALERTS_SHOWN = 8
_QUIET_ALERTS_SHOWN = 2
_MOVES_SHOWN = 10
_MOVES_CONSIDERED = 500
_TREND_POINTS = 30
_URGENCY = ("critical", "warning", "info", "low")


class Headline(NamedTuple):
    tone: str
    text: str


def trends(
    session: Session, history_ids: Iterable[int | None], until: date = date.max
) -> dict[int, list[float]]:
    histories = read_histories(session, list(filter(None, history_ids)))
    return {
        history_id: [n.value for n in nights if n.valid and n.value is not None and n.night <= until][
            -_TREND_POINTS:
        ]
        for history_id, nights in histories.items()
    }


def alert_trends(session: Session, alerts: Sequence[AlertView]) -> dict[int, list[float]]:
    return trends(session, (alert.series[0].series_id for alert in alerts if alert.series))


def last_night(
    session: Session, metric_of: Callable[[Point], Metric], night: date | None = None
) -> dict[str, Any]:
    """Returns the page's values. Alerts and suspects are as they stand now, so an earlier night shows none."""
    latest = night_before(session)
    if (night := night or latest) is None:
        return {"outcome": None}
    outcome, is_latest = read_night(session, night), night == latest
    active = _most_urgent_first(session) if is_latest else []
    pressing = [a for a in active if a.kind != "improvement" and a.state in (OPEN, ACKNOWLEDGED)]
    # Good news and muted alerts must not push the night's failures off the screen.
    listed = active[: min(_ALERTS_SHOWN, len(pressing) + _QUIET_ALERTS_SHOWN)]
    alerts = [view_alert(session, alert) for alert in listed]
    suspects = sorted(view_suspects(session), key=lambda s: -abs(s.change_pct or 0)) if is_latest else []
    moves = read_moves(session, night)
    shown = _moves_shown(session, night, moves, metric_of)
    return {
        "outcome": outcome,
        "is_latest": is_latest,
        "age_days": (utc_now().date() - night).days,
        "earlier": night_before(session, night),
        "later": night_after(session, night),
        "headline": _headline(
            outcome, pressing, sum(a.state == STALE for a in active), len(suspects), is_latest
        ),
        "regressions": sum(alert.kind == "regression" for alert in pressing),
        "alerts": alerts,
        "alert_count": len(active),
        "suspects": suspects,
        "undelivered": undelivered(session) if is_latest else [],
        "measured": len(moves),
        "moves": shown,
        "trends": trends(session, (move.history_id for move, _, _ in shown), night)
        | alert_trends(session, alerts),
    }


def _most_urgent_first(session: Session) -> list[Alert]:
    return sorted(
        session.scalars(select(Alert).where(Alert.state.in_(LISTED))),
        key=lambda a: (a.kind == "improvement", LISTED.index(a.state), _URGENCY.index(severity_of(a)), -a.id),
    )


def _moves_shown(
    session: Session, night: date, moves: list[Move], metric_of: Callable[[Point], Metric]
) -> list[tuple[Move, Series, Change | None]]:
    """Picks the largest moves, and compares each with its earlier nights. On a first night, speeds come first."""
    series = series_by_id(session, (move.history_id for move in moves[:_MOVES_CONSIDERED]))

    def interest(move: Move) -> tuple[object, ...]:
        own = series[move.history_id]
        usual = own.params.get("n_ubatch", 512) == 512
        is_speed = own.metric == TOKENS_PER_S.name
        return -move.distance_pct, not move.earlier_nights, not is_speed, not usual, own.model, own.test

    picked = sorted(moves[:_MOVES_CONSIDERED], key=interest)[:_MOVES_SHOWN]
    histories = observe_histories(session, [move.history_id for move in picked])

    def change_of(move: Move) -> Change | None:
        if not move.earlier_nights:
            return None
        valued = [one for one in histories[move.history_id] if one.value is not None]
        *before, tonight = (one for one in valued if one.night and one.night <= night)
        metric = metric_of(point_of(series[move.history_id]))
        noise = night_noise(before, metric)
        alpha = ALPHA / len(moves)  # these were picked as the largest of them all
        recent = before[-move.earlier_nights :]
        return change_between(recent, [tonight], metric, "unpaired", alpha=alpha, noise=(noise, noise))

    shown = [(move, series[move.history_id], change_of(move)) for move in picked]
    return sorted(shown, key=lambda row: -abs(row[2].change_pct or 0) if row[2] else 0)


def _headline(
    outcome: NightOutcome, pressing: Sequence[Alert], stale: int, suspects: int, is_latest: bool
) -> Headline:
    regressions = sum(alert.kind == "regression" for alert in pressing)
    troubles = [
        (regressions, "regression is open", "regressions are open"),
        (len(outcome.failed), "job failed", "jobs failed"),
        (len(outcome.missing), "job has no result", "jobs have no result"),
        (len(outcome.quarantined), "value was quarantined", "values were quarantined"),
        (len(outcome.silent_hosts), "host did not run", "hosts did not run"),
        (len(pressing) - regressions, "other alert is open", "other alerts are open"),
        (stale, "alert is no longer measured", "alerts are no longer measured"),
    ]
    if found := [f"{count:,} {one if count == 1 else many}" for count, one, many in troubles if count]:
        return Headline("bad" if regressions or outcome.failed else "warn", ", ".join(found) + ".")
    if not outcome.succeeded:
        return Headline("warn", "Nothing was measured.")
    ran = "Every job that ran succeeded." if outcome.deferred else "Every job succeeded."
    if outcome.unanalysed:
        return Headline("warn", f"{ran} The results have not been analysed yet.")
    if suspects:
        return Headline("warn", f"{ran} Nothing is proven worse, but {suspects:,} series may be.")
    return Headline("good", f"{ran} No regression is open." if is_latest else ran)
