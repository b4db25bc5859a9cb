"""A against B from stored results, and driver verdicts."""

from collections import Counter
from dataclasses import dataclass

from fastapi import APIRouter, Response
from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.errors import InputError
from gpubench_ops.records.change import By
from gpubench_ops.reports.driver_verdict import answer_line
from gpubench_ops.warehouse.catalogue import comparable_names, usual_pair
from gpubench_ops.warehouse.comparison import compare_stored
from gpubench_ops.warehouse.narrowing import Narrowing
from gpubench_ops.warehouse.paging import page_of, read_page
from gpubench_ops.warehouse.stored_comparisons import read_comparison
from gpubench_ops.warehouse.tables.comparisons import ComparisonRow
from gpubench_ops.warehouse.tables.results import Series
from gpubench_ops.web.visit import PageNumber, Visiting, Words, found
from gpubench_ops.web.words import with_words

router = APIRouter()

_VERDICTS_A_PAGE = 10


@dataclass(frozen=True)
class _ByWords(Narrowing):
    words: str = ""

    def keeps(self, series: Series) -> bool:
        return bool(with_words([series.model], self.words))


def _narrowing(session: Session, words: str) -> Narrowing:
    if not words.strip():
        return Narrowing()
    if not with_words(session.scalars(select(Series.model).distinct()), words):
        raise InputError(f"no model matches {words.strip()!r}")
    return _ByWords(words=words)


@router.get("/compare")
def compare(
    visit: Visiting,
    by: By = "environment",
    old: Words = "",
    new: Words = "",
    model: Words = "",
    page: PageNumber = 1,
    verdict_page: PageNumber = 1,
) -> Response:
    comparison = problem = None
    with visit.warehouse.reading() as session:
        if old and new:
            try:
                narrowing = _narrowing(session, model)
                comparison = compare_stored(
                    session, old, new, metric_of=visit.settings.metric, by=by, narrowing=narrowing
                )
            except InputError as error:
                problem = str(error)
        rows = [*comparison.series, *comparison.unmatched] if comparison else []
        newest = select(ComparisonRow).order_by(ComparisonRow.made_at.desc())
        names = comparable_names(session, by)
        if not (old and new) and len(names) > 1:
            old, new = usual_pair(session, by, names) or list(names)[1::-1]
        return visit.page(
            "compare.html",
            form={"by": by, "old": old, "new": new, "model": model},
            names={**names, **{name: None for name in (old, new) if name and name not in names}},
            comparison=comparison,
            problem=problem,
            tally=Counter(row.outcome for row in rows),
            listed=page_of(rows, page),
            verdicts=read_page(session, newest, verdict_page, _VERDICTS_A_PAGE),
        )


@router.get("/verdicts/{verdict_id}")
def verdict(visit: Visiting, verdict_id: str) -> Response:
    with visit.warehouse.reading() as session:
        kept = found(read_comparison(session, verdict_id), "There is no such verdict.")
    return visit.page("verdict.html", verdict=kept, answer=answer_line(kept))
