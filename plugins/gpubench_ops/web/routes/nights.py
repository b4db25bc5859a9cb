"""Last night, and the nights before it."""

from datetime import date

from fastapi import APIRouter, Response

from gpubench_ops.web.last_night import last_night
from gpubench_ops.web.visit import Visiting

router = APIRouter()


@router.get("/")
def latest_night(visit: Visiting) -> Response:
    with visit.warehouse.reading() as session:
        return visit.page("last_night.html", **last_night(session, visit.settings.metric))


@router.get("/nights/{night}")
def one_night(visit: Visiting, night: date) -> Response:
    with visit.warehouse.reading() as session:
        return visit.page("last_night.html", **last_night(session, visit.settings.metric, night))
