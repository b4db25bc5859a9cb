"""Models by environments."""

from fastapi import APIRouter, Response

from gpubench_ops.reports.matrix import read_contests, read_matrix
from gpubench_ops.warehouse.paging import page_of
from gpubench_ops.web.visit import PageNumber, Visiting, Words, found

router = APIRouter()

_MODELS_A_PAGE = 15


@router.get("/matrix")
def matrix(
    visit: Visiting, test: str = "", q: Words = "", older: bool = False, page: PageNumber = 1
) -> Response:
    with visit.warehouse.reading() as session:
        contests = read_contests(session, older_too=older)
        if not contests:
            return visit.page("matrix.html", matrix=None)
        wanted = next((contest for contest in contests if test in ("", contest.id)), None)
        contest = found(wanted, "That test has not been measured lately.")
        words = q.casefold().split()
        models = [model for model in contest.models if all(word in model.casefold() for word in words)]
        listed = page_of(models, page, _MODELS_A_PAGE)
        table = read_matrix(session, contest, listed.items, visit.settings.metric)
        return visit.page("matrix.html", matrix=table, contests=contests, listed=listed, q=q, older=older)
