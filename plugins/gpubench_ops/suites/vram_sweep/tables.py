"""Each night's memory formula, and its version."""

from datetime import date
from typing import Any

from sqlalchemy import ForeignKey, Index
from sqlalchemy.orm import Mapped, mapped_column

from gpubench_ops.warehouse.tables.base import Base


class VramFormulaRow(Base):
    __tablename__ = "vram_formulas"

    result_id: Mapped[str] = mapped_column(ForeignKey("results.id"), primary_key=True)
    case: Mapped[str] = mapped_column("case_key")
    night: Mapped[date]
    version: Mapped[int]
    shape: Mapped[str]
    formula: Mapped[str]
    intercept_mib: Mapped[float]
    slope_mib: Mapped[float]
    held_out_pct: Mapped[float]
    drift_pct: Mapped[float | None]  # against the first fit of the version that was current
    assessment: Mapped[dict[str, Any]]

    __table_args__ = (Index(None, "case_key", "version"),)
