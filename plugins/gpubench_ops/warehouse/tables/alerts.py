"""Alerts, what their verdicts ask for, and the messages about them."""

from datetime import date, datetime
from typing import Any

from sqlalchemy import JSON, ForeignKey, false
from sqlalchemy.orm import Mapped, mapped_column, relationship

from gpubench_ops.warehouse.tables.base import Base
from gpubench_ops.warehouse.tables.facts import TriageStep
from gpubench_ops.warehouse.tables.results import Series

LAGGING = "lagging"  # the one kind that compares hosts, and so is no part of a series' verdict


class Alert(Base):
    __tablename__ = "alerts"

    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]
    state: Mapped[str] = mapped_column(index=True)  # this and `muted_until` follow from its members and steps
    cause: Mapped[str]
    changed: Mapped[dict[str, Any]]
    signature: Mapped[str]  # findings with the same one, at the same time, have one cause
    culprit: Mapped[str | None]  # the commit, which then names the cause in its place
    opened_at: Mapped[datetime]
    closed_at: Mapped[datetime | None]
    muted_until: Mapped[date | None]
    note: Mapped[str | None]  # the latest
    # Since when it waits for runs that may tell its cause. NULL: ready to be told.
    waiting_since: Mapped[datetime | None] = mapped_column("held_since")
    bisection_id: Mapped[str | None] = mapped_column(ForeignKey("bisections.id"))
    told: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))  # see announcing.Told

    members: Mapped[list["AlertMember"]] = relationship(
        back_populates="alert", lazy="selectin", order_by="AlertMember.id"
    )
    bisection: Mapped["BisectionRow | None"] = relationship(lazy="joined")
    steps: Mapped[list[TriageStep]] = relationship(order_by=TriageStep.id)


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
    resolved_date: Mapped[date | None]
    resolution: Mapped[str | None]  # fixed or recovered
    ended_by: Mapped[str | None]  # and by what
    # What an acceptance of it would name: see Finding. A lag's `machine` names the hosts that are ahead.
    builds: Mapped[list[Any] | None] = mapped_column(JSON(none_as_null=True))
    machine: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
    acceptance_id: Mapped[int | None]  # the one that covers it
    change_pct: Mapped[float | None]
    low_pct: Mapped[float | None]
    high_pct: Mapped[float | None]
    status: Mapped[str | None]
    evidence: Mapped[str]
    provisional: Mapped[bool]
    imported: Mapped[bool]
    # Two builds were run side by side, and differ.
    proven_by_pairs: Mapped[bool] = mapped_column("rerunnable")
    verified: Mapped[bool] = mapped_column(server_default=false())  # the culprit was tried on this series
    lapsed: Mapped[str | None]  # stale or withdrawn: it no longer stands, and was not seen to be fixed
    partly_fixed: Mapped[str | None] = mapped_column("partly_mended")  # a gain that did not end it, in words
    gain_date: Mapped[date | None]
    revert_pct: Mapped[float | None]
    good_result_id: Mapped[str | None] = mapped_column(ForeignKey("results.id"))
    bad_result_id: Mapped[str | None] = mapped_column(ForeignKey("results.id"))

    alert: Mapped[Alert] = relationship(back_populates="members")

    @property
    def stands(self) -> bool:
        return self.resolved_date is None and self.lapsed is None

    @property
    def is_open(self) -> bool:
        return self.stands and self.acceptance_id is None


class Watch(Base):
    """What one history's latest verdict asks for. It can all be worked out again."""

    __tablename__ = "watches"

    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"), primary_key=True)
    dirty: Mapped[bool] = mapped_column("stale", index=True)  # it has results that were not looked at
    next_step: Mapped[str | None] = mapped_column(index=True)  # the request's aim, or "wait"
    request: Mapped[list[Any] | None] = mapped_column(JSON(none_as_null=True))
    control_plan: Mapped[dict[str, Any] | None] = mapped_column("outlook", JSON(none_as_null=True))
    bookmark: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))  # see verdict.bookmark
    first_bad_date: Mapped[date | None]  # while it is suspected
    change_pct: Mapped[float | None]
    new_result_id: Mapped[str | None] = mapped_column(ForeignKey("results.id"))
    # Its latest value against those before, so that a page need not read every history to find the largest moves.
    moved_night: Mapped[date | None]
    moved_pct: Mapped[float | None]  # positive is better


class CommitRange(Base):
    """The commits between two builds, kept so that a verdict needs no git. There are none without a git history."""

    __tablename__ = "commit_ranges"

    environment: Mapped[str] = mapped_column(primary_key=True)
    old: Mapped[str] = mapped_column(primary_key=True)
    new: Mapped[str] = mapped_column(primary_key=True)
    commits: Mapped[list[Any]]

    @staticmethod
    def key_of(series: Series) -> str:
        return f"{series.host} / {series.environment_label}"


class RevertRow(Base):
    """What git made of taking a commit out of a later build."""

    __tablename__ = "reverts"

    environment: Mapped[str] = mapped_column(primary_key=True)  # as in CommitRange
    culprit: Mapped[str] = mapped_column(primary_key=True)
    onto: Mapped[str] = mapped_column(primary_key=True)
    reverted: Mapped[str | None]  # NULL: it does not revert cleanly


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
    alert_id: Mapped[int | None]
    # As it stood when the body was written: a message may be delivered days later.
    alert: Mapped[dict[str, Any] | None] = mapped_column(JSON(none_as_null=True))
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
