"""Stores and reads the comparisons that are kept."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.records.change import Comparison
from gpubench_ops.warehouse.tables.comparisons import ComparisonRow


def store_comparison(session: Session, comparison: Comparison) -> bool:
    """False if it is there already."""
    if session.get(ComparisonRow, comparison.id):
        return False
    kind = "backfill" if comparison.dates else "pairs"
    own = {"id": comparison.id, "kind": kind, "made_at": comparison.made_at, "title": comparison.title}
    session.add(ComparisonRow(**own, document=comparison.model_dump(mode="json")))
    return True


def read_comparison(session: Session, comparison_id: str) -> Comparison | None:
    row = session.get(ComparisonRow, comparison_id)
    return Comparison.model_validate(row.document) if row else None


def read_comparisons(session: Session, limit: int = 100) -> list[Comparison]:
    """Newest first."""
    newest = select(ComparisonRow.document).order_by(ComparisonRow.made_at.desc()).limit(limit)
    return [Comparison.model_validate(document) for document in session.scalars(newest)]
