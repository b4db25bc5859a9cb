"""Stores and reads verdicts: the comparisons that are kept."""

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.records.change import Comparison
from gpubench_ops.warehouse.tables.verdicts import VerdictRow


def store_verdict(session: Session, verdict: Comparison) -> bool:
    """False if it is there already."""
    if session.get(VerdictRow, verdict.id):
        return False
    kind = "backfill" if verdict.dates else "pairs"
    own = {"id": verdict.id, "kind": kind, "made_at": verdict.made_at, "title": verdict.title}
    session.add(VerdictRow(**own, document=verdict.model_dump(mode="json")))
    return True


def read_verdict(session: Session, verdict_id: str) -> Comparison | None:
    row = session.get(VerdictRow, verdict_id)
    return Comparison.model_validate(row.document) if row else None


def read_verdicts(session: Session, limit: int = 100) -> list[Comparison]:
    """Newest first."""
    newest = select(VerdictRow.document).order_by(VerdictRow.made_at.desc()).limit(limit)
    return [Comparison.model_validate(document) for document in session.scalars(newest)]
