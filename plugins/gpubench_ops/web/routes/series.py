"""The list of series, and one series' history."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from sqlalchemy import select

from gpubench_ops.alerts.caveats import read_caveats
from gpubench_ops.alerts.view import view_suspects
from gpubench_ops.reports.timeline import read_timeline
from gpubench_ops.warehouse.catalogue import find_series, in_other_environments, outside_history
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.paging import page_of, read_page
from gpubench_ops.warehouse.tables.alerts import AlertMember
from gpubench_ops.warehouse.tables.results import Series
from gpubench_ops.web.charts import OVERLAY_COLOURS, history_chart
from gpubench_ops.web.visit import PageNumber, RowNumber, Visiting, Words, found

router = APIRouter()

_OVERLAID_BY_DEFAULT = 3
_ROWS = 20


@router.get("/series")
def all_series(visit: Visiting, q: Words = "", page: PageNumber = 1) -> Response:
    with visit.warehouse.reading() as session:
        listed = read_page(session, find_series(q), page)
        histories = read_histories(session, [series.id for series in listed.items])
        return visit.page("series_list.html", q=q, listed=listed, histories=histories)


@router.get("/series/{series_id}")
def one_series(
    visit: Visiting,
    series_id: RowNumber,
    beside: Annotated[list[int] | None, Query()] = None,
    page: PageNumber = 1,
) -> Response:
    with visit.warehouse.reading() as session:
        series = found(session.get(Series, series_id), f"There is no series {series_id}.")
        if series.joins_id:
            return visit.redirect("series", series.joins_id)
        moments = read_timeline(session, series.id)
        others = in_other_environments(session, series)
        chosen = others[:_OVERLAID_BY_DEFAULT] if beside is None else [s for s in others if s.id in beside]
        histories = read_histories(session, [other.id for other in chosen[: 2 * OVERLAY_COLOURS]])
        overlaid = {other: histories[other.id] for other in chosen if other.id in histories}
        members = select(AlertMember).filter_by(series_id=series.id).order_by(AlertMember.id.desc())
        return visit.page(
            "series.html",
            series=series,
            latest=next((moment for moment in reversed(moments) if moment.night.valid), None),
            steps=[moment for moment in moments if moment.step_pct is not None],
            nights=page_of(moments[::-1], page, _ROWS),
            chart=history_chart(series, moments, overlaid),
            others=others,
            overlaid=overlaid,
            members=session.scalars(members.limit(_ROWS)).all(),
            outside=outside_history(session, series.id, _ROWS),
        )


@router.get("/suspects")
def suspects(visit: Visiting, page: PageNumber = 1) -> Response:
    with visit.warehouse.reading() as session:
        return visit.page(
            "suspects.html", listed=page_of(view_suspects(session), page), caveats=read_caveats(session)
        )
