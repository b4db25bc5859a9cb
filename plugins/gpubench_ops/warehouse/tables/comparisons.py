"""Driver verdicts, and the backfilled dates that wait for one."""

from datetime import datetime
from typing import Any

from sqlalchemy.orm import Mapped, mapped_column

from gpubench_ops.warehouse.tables.base import Base


class ComparisonRow(Base):
    __tablename__ = "verdicts"

    id: Mapped[str] = mapped_column(primary_key=True)
    kind: Mapped[str]
    made_at: Mapped[datetime] = mapped_column(index=True)
    title: Mapped[str]
    document: Mapped[dict[str, Any]]  # a records.change.Comparison


class BackfillDateRow(Base):
    """It goes when its verdict is written."""

    __tablename__ = "backfill_dates"

    run: Mapped[str] = mapped_column(primary_key=True)
    host: Mapped[str] = mapped_column(primary_key=True)
    finished: Mapped[bool]
    document: Mapped[dict[str, Any]]
