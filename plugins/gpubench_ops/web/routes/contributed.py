"""Other people's results by GPU, and one contributor against one of our hosts."""

from fastapi import APIRouter, Response
from sqlalchemy import select

from gpubench_ops.errors import InputError
from gpubench_ops.experiments.outside import CONTRIBUTED, compare_outside
from gpubench_ops.reports.contributed import by_gpu
from gpubench_ops.warehouse.bundles import read_contributions
from gpubench_ops.warehouse.paging import page_of
from gpubench_ops.warehouse.tables.results import Series
from gpubench_ops.web.visit import PageNumber, Visiting, Words

router = APIRouter()

_TABLES_A_PAGE = 10


@router.get("/contributed")
def contributed(visit: Visiting, host: Words = "", name: Words = "", page: PageNumber = 1) -> Response:
    comparison = problem = None
    with visit.warehouse.reading() as session:
        if host and name:
            try:
                sides = f"host={host}", f"{CONTRIBUTED}={name}"
                comparison = compare_outside(session, *sides, metric_of=visit.settings.metric)
            except InputError as error:
                problem = str(error)
        contributions = read_contributions(session)
        listed = (
            page_of(comparison.series, page)
            if comparison
            else page_of(by_gpu(contributions), page, _TABLES_A_PAGE)
        )
        return visit.page(
            "contributed.html",
            choices={
                "host": (host, sorted(session.scalars(select(Series.host).distinct()))),
                "name": (name, sorted({one.name for one in contributions})),
            },
            comparison=comparison,
            problem=problem,
            listed=listed,
            tables=() if comparison else listed.items,
        )
