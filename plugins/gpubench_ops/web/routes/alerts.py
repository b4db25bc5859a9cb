"""Alerts, their evidence, and triage."""

from datetime import date, timedelta
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response
from sqlalchemy import select

from gpubench_ops.alerts import triage
from gpubench_ops.alerts.caveats import read_caveats
from gpubench_ops.alerts.lifecycle import LISTED
from gpubench_ops.alerts.view import view_alert
from gpubench_ops.errors import InputError
from gpubench_ops.records import utc_now
from gpubench_ops.reports.timeline import read_timeline
from gpubench_ops.warehouse.paging import page_of, read_page
from gpubench_ops.warehouse.tables.alerts import Alert
from gpubench_ops.warehouse.tables.results import Series
from gpubench_ops.web.charts import history_chart
from gpubench_ops.web.last_night import alert_trends, trends
from gpubench_ops.web.visit import PageNumber, RowNumber, Visiting, found

router = APIRouter()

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
            "alert_list.html", show=show, listed=listed, alerts=alerts, trends=alert_trends(session, alerts), caveats=read_caveats(session)
        )


@router.get("/alerts/{alert_id}")
def one_alert(visit: Visiting, alert_id: RowNumber, page: PageNumber = 1) -> Response:
    with visit.warehouse.reading() as session:
        alert = view_alert(session, found(session.get(Alert, alert_id), f"There is no alert {alert_id}."))
        lead_id = alert.series[0].series_id if alert.series else None
        lead = session.get(Series, lead_id) if lead_id else None
        listed = page_of(alert.series, page, _ROWS)
        return visit.page(
            "alert.html",
            alert=alert,
            is_active=alert.state in LISTED,
            lead=lead,
            chart=history_chart(lead, read_timeline(session, lead.id), {}) if lead else None,
            listed=listed,
            trends=trends(session, (series.series_id for series in listed.items)),
            tomorrow=utc_now().date() + timedelta(days=1),
            next_week=utc_now().date() + timedelta(days=7),
        )


@router.post("/alerts/{alert_id}/{action}")
def act(
    visit: Visiting,
    alert_id: RowNumber,
    action: Literal["acknowledge", "accept", "reopen", "mute"],
    note: Annotated[str, Form(max_length=2000)] = "",
    until: Annotated[date | None, Form()] = None,
) -> Response:
    signed = note.strip() or None, visit.visitor.name
    with visit.warehouse.writing() as session:
        if action != "mute":
            _ACTIONS[action](session, alert_id, *signed)
        elif until:
            triage.mute(session, alert_id, until, *signed)
        else:
            raise InputError("give the date until which to mute the alert")
    return visit.redirect("alerts", alert_id)
