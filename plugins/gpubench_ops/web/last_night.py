"""What the Last night page shows, in Airflow and as a static file."""

from collections.abc import Callable, Iterable, Sequence
from datetime import date
from typing import Any, NamedTuple

from sqlalchemy.orm import Session

from gpubench_ops.alerts.caveats import NOT_ANALYSED, Caveats, phrases, read_caveats, regressions_on
from gpubench_ops.alerts.lifecycle import ACKNOWLEDGED, ACTIVE, OPEN
from gpubench_ops.alerts.outbox import undelivered
from gpubench_ops.alerts.view import AlertView, most_urgent_first, view_alert, view_suspects
from gpubench_ops.analysis.change import ALPHA, change_between
from gpubench_ops.analysis.noise import night_noise
from gpubench_ops.records import TOKENS_PER_S, Metric, Point, Status, utc_now
from gpubench_ops.records.change import Change
from gpubench_ops.reports.overview import JobOutcome, Overview, overview, worst_models_first
from gpubench_ops.warehouse.catalogue import exclusions, series_by_id
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.moves import LatestMove, read_moves
from gpubench_ops.warehouse.nights import (
    NightOutcome,
    night_after,
    night_before,
    read_main_values,
    read_night,
)
from gpubench_ops.warehouse.observations import observe_histories
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import Alert
from gpubench_ops.warehouse.tables.results import ResultRow, Series
from gpubench_ops.web.public_names import DisplayNames

_ALERTS_SHOWN = 8
_QUIET_ALERTS_SHOWN = 2
_MOVES_SHOWN = 10
_MOVES_CONSIDERED = 500
_TREND_POINTS = 30
_MODELS_SHOWN = 15


class Headline(NamedTuple):
    tone: str
    text: str


def trends(
    session: Session, history_ids: Iterable[int | None], until: date = date.max
) -> dict[int, list[float]]:
    histories = read_histories(
        session, list(filter(None, history_ids)), _TREND_POINTS if until == date.max else None
    )
    return {
        history_id: [n.value for n in nights if n.valid and n.value is not None and n.night <= until][
            -_TREND_POINTS:
        ]
        for history_id, nights in histories.items()
    }


def alert_trends(session: Session, alerts: Sequence[AlertView]) -> dict[int, list[float]]:
    return trends(session, (alert.series[0].series_id for alert in alerts if alert.series))


def last_night(
    session: Session, metric_of: Callable[[Point], Metric], night: date | None = None, *, whole: bool = False
) -> dict[str, Any]:
    """Returns the page's values. Alerts and suspects are as they stand now, so an earlier night shows none.

    With `whole`, no list is cut short: it is for a page that cannot link to the rest.
    """
    latest = night_before(session)
    if (night := night or latest) is None:
        return {"outcome": None}
    outcome, is_latest = read_night(session, night), night == latest
    active = most_urgent_first(session) if is_latest else []
    pressing = [a for a in active if a.kind != "improvement" and a.state in (OPEN, ACKNOWLEDGED)]
    # Good news and muted alerts must not push the night's failures off the screen.
    listed = active if whole else active[: min(_ALERTS_SHOWN, len(pressing) + _QUIET_ALERTS_SHOWN)]
    alerts = [view_alert(session, alert, brief=True) for alert in listed]
    suspects = view_suspects(session) if is_latest else []
    excluded = exclusions(session, (row.id for row in outcome.results))
    measured, moves = read_moves(session, night)
    shown = _moves_shown(session, night, moves, measured, metric_of)
    table, more_models = read_overview(session, outcome, None if whole else _MODELS_SHOWN, DisplayNames())
    return {
        "outcome": outcome,
        "is_latest": is_latest,
        "age_days": (utc_now().date() - night).days,
        "earlier": night_before(session, night),
        "later": night_after(session, night),
        "headline": _latest_headline(session, outcome, pressing)
        if is_latest
        else _earlier_headline(session, outcome, len(excluded)),
        "regressions": sum(alert.kind == "regression" and alert.state in ACTIVE for alert in active),
        "excluded": [(row, excluded[row.id]) for row in outcome.results if row.id in excluded],
        "alerts": alerts,
        "alert_count": len(active),
        "suspects": suspects,
        "undelivered": undelivered(session) if is_latest else [],
        "measured": measured,
        "overview": table,
        "more_models": more_models,
        "moves": shown,
        "trends": trends(session, (move.history_id for move, _, _ in shown), date.max if is_latest else night)
        | alert_trends(session, alerts),
    }


def read_overview(
    session: Session, outcome: NightOutcome, most: int | None, names: DisplayNames
) -> tuple[Overview, int]:
    """Returns the night's table for at most so many models, the worst first, and how many more there are."""
    results = [row for row in outcome.results if row.model]
    models = worst_models_first((row.model, Status(row.status)) for row in results)
    shown = set(models[:most])
    results = [row for row in results if row.model in shown]
    main, several_hosts = read_main_values(session, results), len(outcome.hosts) > 1
    excluded = exclusions(session, (row.id for row in results))

    def entry(row: ResultRow) -> JobOutcome:
        label = names.name("environment", row.environment), names.name("variant", row.variant)
        values = {
            point.replace(test=names.name("test", point.test), params=names.params(point.params)): value
            for point, value in main.get(row.id, {}).items()
        }
        return JobOutcome(
            names.name("model", row.model),
            f"{names.host(row.host)} / " * several_hosts + "+".join(filter(None, label)),
            *(names.name("suite", row.suite), Status(row.status), row.id, values, row.id in excluded),
            over_budget=row.id in outcome.over_budget,
        )

    return overview(list(map(entry, results))), len(models) - len(shown)


def _moves_shown(
    session: Session,
    night: date,
    moves: list[LatestMove],
    measured: int,
    metric_of: Callable[[Point], Metric],
) -> list[tuple[LatestMove, Series, Change | None]]:
    """Picks the largest moves, and compares each with its earlier nights. On a first night, speeds come first.

    Half of the places are kept for losses, which a night of large gains would hide.
    """
    losses = [move for move in moves if move.gain_pct < 0][: _MOVES_SHOWN // 2]
    moves = list(dict.fromkeys([*losses, *moves[:_MOVES_CONSIDERED]]))
    series = series_by_id(session, (move.history_id for move in moves))

    def interest(move: LatestMove) -> tuple[object, ...]:
        own = series[move.history_id]
        usual = own.params.get("n_ubatch", 512) == 512
        is_speed = own.metric == TOKENS_PER_S.name
        return (
            move not in losses,
            -abs(move.gain_pct),
            not move.earlier_nights,
            not is_speed,
            not usual,
            own.model,
            own.test,
        )

    picked = sorted(moves, key=interest)[:_MOVES_SHOWN]
    histories = observe_histories(session, [move.history_id for move in picked])

    def change_of(move: LatestMove) -> Change | None:
        if not move.earlier_nights:
            return None
        valued = [one for one in histories[move.history_id] if one.value is not None]
        *before, tonight = (one for one in valued if one.night and one.night <= night)
        metric = metric_of(point_of(series[move.history_id]))
        noise = night_noise(before, metric)
        alpha = ALPHA / measured  # these were picked as the largest of them all
        recent = before[-move.earlier_nights :]
        return change_between(recent, [tonight], metric, "unpaired", alpha=alpha, noise=(noise, noise))

    shown = [(move, series[move.history_id], change_of(move)) for move in picked]
    return sorted(
        shown, key=lambda row: (row[0].gain_pct >= 0, -abs(row[2].change_pct or 0) if row[2] else 0)
    )


def _headline(outcome: NightOutcome, alerts: Sequence[str], caveats: Caveats, *, is_bad: bool) -> Headline:
    """It is green only if every job that ran succeeded, and nothing else is wrong or in doubt."""
    counts = [
        (len(outcome.failed), "job failed", "jobs failed"),
        (len(outcome.over_budget), "job is over budget", "jobs are over budget"),
        (len(outcome.missing), "job has no result", "jobs have no result"),
        (len(outcome.quarantined), "value was quarantined", "values were quarantined"),
        (len(outcome.silent_hosts), "host did not run", "hosts did not run"),
    ]
    if troubles := [*alerts, *phrases(counts)]:
        return Headline("bad" if is_bad or outcome.failed else "warn", caveats.said(*troubles))
    if not outcome.succeeded:
        return Headline("warn", f"Nothing was measured{', and ' + said if (said := caveats.said()) else '.'}")
    ran = "Every job that ran succeeded" if outcome.deferred else "Every job succeeded"
    if caveats.doubts:
        return Headline("warn", f"{ran}, but {caveats.said()}")
    return Headline("good", f"{ran}. {caveats.said()}".strip())


def _latest_headline(session: Session, outcome: NightOutcome, pressing: Sequence[Alert]) -> Headline:
    regressions = sum(alert.kind == "regression" for alert in pressing)
    counts = [
        (regressions, "regression is open", "regressions are open"),
        (len(pressing) - regressions, "other alert is open", "other alerts are open"),
    ]
    tone, text = _headline(outcome, phrases(counts), read_caveats(session), is_bad=bool(regressions))
    return Headline(tone, f"{text} No regression is open." if tone == "good" else text)


def _earlier_headline(session: Session, outcome: NightOutcome, excluded: int) -> Headline:
    stood = [(regressions_on(session, outcome.night), "regression stood", "regressions stood")]
    doubts = phrases([(excluded, "result is excluded", "results are excluded")])
    caveats = Caveats(doubts + [NOT_ANALYSED] * bool(outcome.unanalysed), 0)
    return _headline(outcome, [f"{said} on this night" for said in phrases(stood)], caveats, is_bad=False)
