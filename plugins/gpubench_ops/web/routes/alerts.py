"""Alerts, their evidence, and triage."""

from datetime import timedelta
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response
from sqlalchemy import select

from gpubench_ops.alerts import triage
from gpubench_ops.alerts.caveats import read_caveats
from gpubench_ops.alerts.lagging import series_ahead
from gpubench_ops.alerts.lifecycle import LISTED
from gpubench_ops.alerts.view import view_alert
from gpubench_ops.errors import InputError
from gpubench_ops.records import utc_now
from gpubench_ops.reports.timeline import read_timeline
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.paging import page_of, read_page
from gpubench_ops.warehouse.tables.alerts import Alert
from gpubench_ops.warehouse.tables.results import Series
from gpubench_ops.web.bisection import read_search
from gpubench_ops.web.charts import OVERLAY_COLOURS, history_chart
from gpubench_ops.web.forms import date_of, note_of
from gpubench_ops.web.last_night import alert_trends, trends
from gpubench_ops.web.visit import PageNumber, RowNumber, Visit, Visiting, found

router = APIRouter()

Action = Literal["acknowledge", "accept", "reopen", "mute"]

_ROWS = 20
_ACTIONS = {"acknowledge": triage.acknowledge, "accept": triage.accept, "reopen": triage.reopen}


@router.get("/alerts")
def all_alerts(
    visit: Visiting, show: Literal["active", "closed"] = "active", page: PageNumber = 1
) -> Response:
    wanted = Alert.state.in_(LISTED) if show == "active" else Alert.state.not_in(LISTED)
    query = select(Alert).where(wanted).order_by(Alert.kind == "improvement", Alert.id.desc())
    with visit.warehouse.reading() as session:
        listed = read_page(session, query, page, _ROWS)
        alerts = [view_alert(session, alert, brief=True) for alert in listed.items]
        return visit.page(
            "alert_list.html",
            show=show,
            listed=listed,
            alerts=alerts,
            trends=alert_trends(session, alerts),
            caveats=read_caveats(session),
        )


@router.get("/alerts/{alert_id}")
def one_alert(visit: Visiting, alert_id: RowNumber, page: PageNumber = 1) -> Response:
    return _alert_page(visit, alert_id, page)


def _alert_page(
    visit: Visit, alert_id: int, page: int, problem: str = "", note: str = "", until: str | None = None
) -> Response:
    with visit.warehouse.reading() as session:
        stored = found(session.get(Alert, alert_id), f"There is no alert {alert_id}.")
        alert = view_alert(session, stored)
        lead_id = alert.series[0].series_id if alert.series else None
        lead = session.get(Series, lead_id) if lead_id else None
        ahead = series_ahead(session, stored, lead)[:OVERLAY_COLOURS] if lead else []
        histories = read_histories(session, [one.id for one in ahead]) if ahead else {}
        overlaid = {one: histories[one.id] for one in ahead}
        listed, today = page_of(alert.series, page, _ROWS), utc_now().date()
        return visit.page(
            "alert.html",
            400 if problem else 200,
            alert=alert,
            is_active=alert.state in LISTED,
            lead=lead,
            chart=history_chart(lead, read_timeline(session, lead.id), overlaid) if lead else None,
            search=read_search(session, alert),
            listed=listed,
            trends=trends(session, (series.series_id for series in listed.items)),
            tomorrow=today + timedelta(days=1),
            problem=problem,
            note=note,
            until=today + timedelta(days=7) if until is None else until,
        )


@router.post("/alerts/{alert_id}/{action}")
def act(
    visit: Visiting,
    alert_id: RowNumber,
    action: Action,
    note: Annotated[str, Form()] = "",
    until: Annotated[str, Form()] = "",
) -> Response:
    try:
        signed = note_of(note) or None, visit.visitor.name
        with visit.warehouse.writing() as session:
            if action == "mute":
                triage.mute(session, alert_id, date_of(until), *signed)
            else:
                _ACTIONS[action](session, alert_id, *signed)
    except InputError as error:
        return _alert_page(visit, alert_id, 1, str(error), note, until)
    return visit.redirect("alerts", alert_id)


@router.get("/alerts/{alert_id}/{action}")
def after_a_login(visit: Visiting, alert_id: RowNumber, action: Action) -> Response:
    return visit.back_to_form()
