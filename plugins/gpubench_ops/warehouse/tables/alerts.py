"""Alerts, the evidence behind them, and the messages about them."""

from datetime import date, datetime
from typing import Any

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column, relationship

from gpubench_ops.warehouse.tables.base import Base


class Alert(Base):
    __tablename__ = "alerts"

    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]
    state: Mapped[str] = mapped_column(index=True)
    cause: Mapped[str]
    changed: Mapped[dict[str, Any]]
    signature: Mapped[str]  # findings with the same one, at the same time, have one cause
    opened_at: Mapped[datetime]
    closed_at: Mapped[datetime | None]
    muted_until: Mapped[date | None]
    note: Mapped[str | None]
    # Since when it is held back for runs that may tell its cause. NULL: ready to be told.
    held_since: Mapped[datetime | None]
    bisection_id: Mapped[str | None] = mapped_column(ForeignKey("bisections.id"))

    members: Mapped[list["AlertMember"]] = relationship(
        back_populates="alert", lazy="selectin", order_by="AlertMember.id"
    )


class AlertMember(Base):
    """One series under an alert, or one job where there is no series."""

    __tablename__ = "alert_members"

    id: Mapped[int] = mapped_column(primary_key=True)
    alert_id: Mapped[int] = mapped_column(ForeignKey("alerts.id"), index=True)
    series_id: Mapped[int | None] = mapped_column(ForeignKey("series.id"), index=True)
    case: Mapped[str | None] = mapped_column("case_key")
    host: Mapped[str]
    gpu: Mapped[str]
    environment: Mapped[str]
    model: Mapped[str]
    test: Mapped[str | None]
    metric: Mapped[str | None]
    last_good_date: Mapped[date | None]
    first_bad_date: Mapped[date]
    alerted_date: Mapped[date]
    level_since: Mapped[date | None]  # where a new baseline would start
    resolved_date: Mapped[date | None]
    baseline: Mapped[float | None]
    change_pct: Mapped[float | None]
    low_pct: Mapped[float | None]
    high_pct: Mapped[float | None]
    status: Mapped[str | None]
    evidence: Mapped[str]
    provisional: Mapped[bool]
    imported: Mapped[bool]
    rerunnable: Mapped[bool]  # both builds can be run again
    good_result_id: Mapped[str | None] = mapped_column(ForeignKey("results.id"))
    bad_result_id: Mapped[str | None] = mapped_column(ForeignKey("results.id"))

    alert: Mapped[Alert] = relationship(back_populates="members")


class Watch(Base):
    """The detector's state for one history."""

    __tablename__ = "watches"

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"), primary_key=True)
    stale: Mapped[bool] = mapped_column(index=True)  # it has results that were not looked at
    baseline_from: Mapped[date | None]
    # While suspected: what is wanted next (pair, rerun, retry or wait), and of which results.
    next_step: Mapped[str | None] = mapped_column(index=True)
    first_bad_date: Mapped[date | None]
    change_pct: Mapped[float | None]
    good_result_id: Mapped[str | None] = mapped_column(ForeignKey("results.id"))
    new_result_id: Mapped[str | None] = mapped_column(ForeignKey("results.id"))


class Rerun(Base):
    """One process of a night's build, beside one of an older night's where that can be run."""

    __tablename__ = "reruns"

    id: Mapped[int] = mapped_column(primary_key=True)
    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"), index=True)
    good_result_id: Mapped[str | None] = mapped_column(ForeignKey("results.id"))
    new_result_id: Mapped[str] = mapped_column(ForeignKey("results.id"))
    old: Mapped[float | None]
    new: Mapped[float | None]
    measured_at: Mapped[datetime]


class BisectionRow(Base):
    __tablename__ = "bisections"

    id: Mapped[str] = mapped_column(primary_key=True)
    document: Mapped[dict[str, Any]]


class Message(Base):
    __tablename__ = "messages"

    key: Mapped[str] = mapped_column(primary_key=True)  # what it is about: nothing is said twice
    severity: Mapped[str]
    title: Mapped[str]
    body: Mapped[str]
    created_at: Mapped[datetime]
    routed: Mapped[bool] = mapped_column(index=True)


class Delivery(Base):
    """A message on one route. The route's URL stays in the config."""

    __tablename__ = "deliveries"

    message_key: Mapped[str] = mapped_column(ForeignKey("messages.key"), primary_key=True)
    route: Mapped[str] = mapped_column(primary_key=True)
    attempts: Mapped[int]
    sending_since: Mapped[datetime | None]
    sent_at: Mapped[datetime | None] = mapped_column(index=True)
    error: Mapped[str | None]
