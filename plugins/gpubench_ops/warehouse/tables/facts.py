"""The three facts that verdicts rest on, beside the results. Rows are added, and never edited."""

from datetime import date, datetime
from typing import Any

from sqlalchemy import JSON, ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from gpubench_ops.warehouse.tables.base import Base


class StepRow(Base):
    """See records.history.Step."""

    __tablename__ = "steps"

    id: Mapped[int] = mapped_column(primary_key=True)
    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"), index=True)
    old_build: Mapped[str | None]
    new_build: Mapped[str | None]
    fingerprint_id: Mapped[str] = mapped_column(ForeignKey("fingerprints.id"))
    night: Mapped[date]
    change: Mapped[dict[str, Any]]
    result_ids: Mapped[list[Any]]
    first_bad_date: Mapped[date | None]


class TriageStep(Base):
    """What somebody did with an alert or a result."""

    __tablename__ = "triage_steps"

    id: Mapped[int] = mapped_column(primary_key=True)
    alert_id: Mapped[int | None] = mapped_column(ForeignKey("alerts.id"), index=True)
    result_id: Mapped[str | None] = mapped_column(index=True)
    at: Mapped[datetime | None]
    who: Mapped[str | None]
    action: Mapped[str]
    until: Mapped[date | None]  # of a mute
    takes_back: Mapped[list[Any] | None] = mapped_column(JSON(none_as_null=True))  # these acceptances
    note: Mapped[str | None]


class AcceptanceRow(Base):
    """See records.history.Acceptance. One of a job that has no series names its case."""

    __tablename__ = "acceptances"

    id: Mapped[int] = mapped_column(primary_key=True)
    alert_id: Mapped[int] = mapped_column(ForeignKey("alerts.id"))
    series_id: Mapped[int | None] = mapped_column(ForeignKey("series.id"), index=True)
    case: Mapped[str | None] = mapped_column("case_key")
    kind: Mapped[str]
    status: Mapped[str | None]
    builds: Mapped[list[Any] | None] = mapped_column(JSON(none_as_null=True))
    machine: Mapped[dict[str, Any]]
    last_good_date: Mapped[date]
    first_bad_date: Mapped[date]
    change_pct: Mapped[float | None]
    worst_pct: Mapped[float | None]
