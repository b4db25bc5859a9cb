"""Models by environments."""

from fastapi import APIRouter, Response

from gpubench_ops.reports.matrix import read_contests, read_matrix
from gpubench_ops.warehouse.paging import page_of
from gpubench_ops.web.visit import PageNumber, Visiting, Words, found
from gpubench_ops.web.words import with_words

router = APIRouter()

_MODELS_A_PAGE = 15


@router.get("/matrix")
def matrix(
    visit: Visiting, test: str = "", q: Words = "", older: bool = False, page: PageNumber = 1
) -> Response:
    with visit.warehouse.reading() as session:
        contests, guessed = read_contests(session)
        if not contests:
            return visit.page("matrix.html", matrix=None, guessed=guessed)
        wanted = next((contest for contest in contests if test in ("", contest.id)), None)
        contest = found(wanted, "That test has not been measured.")
        listed = page_of(with_words(contest.models, q), page, _MODELS_A_PAGE)
        table = read_matrix(session, contest, listed.items, visit.settings.metric, older_too=older)
        return visit.page(
            "matrix.html", matrix=table, contests=contests, listed=listed, q=q, older=older, guessed=guessed
        )
