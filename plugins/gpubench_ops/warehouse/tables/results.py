"""Series, results, their measurements and logs, and the plan that they answer."""

from datetime import date, datetime
from typing import Any

from sqlalchemy import ForeignKey, Index, false
from sqlalchemy.orm import Mapped, mapped_column

from gpubench_ops.records.measurement import point_label
from gpubench_ops.warehouse.tables.base import Base, RowId


class Series(Base):
    __tablename__ = "series"

    id: Mapped[int] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(unique=True)  # a hash of the columns from host to metric
    host: Mapped[str]
    gpu: Mapped[str]
    environment: Mapped[str]
    variant: Mapped[str]
    suite: Mapped[str]
    suite_version: Mapped[int]
    model: Mapped[str]
    test: Mapped[str]
    params: Mapped[dict[str, Any]]
    metric: Mapped[str]
    unit: Mapped[str]  # of all its values: one in another unit is converted as it is loaded
    better: Mapped[str]  # this and `watched` follow its latest result
    watched: Mapped[bool]
    # Whether it holds results of these purposes.
    nightly: Mapped[bool] = mapped_column(server_default=false())
    imported: Mapped[bool] = mapped_column(server_default=false())
    # The series whose history this one is part of, by an alias or as an import. NULL: its own.
    joins_id: Mapped[int | None] = mapped_column(ForeignKey("series.id"), index=True)

    @property
    def environment_label(self) -> str:
        return f"{self.environment}+{self.variant}" if self.variant else self.environment

    @property
    def test_label(self) -> str:
        return point_label(self.test, self.params)


class FingerprintRow(Base):
    __tablename__ = "fingerprints"

    id: Mapped[str] = mapped_column(primary_key=True)  # a hash of the fields
    build: Mapped[str | None]
    driver: Mapped[str | None]
    image: Mapped[str | None]
    kernel: Mapped[str | None]
    fields: Mapped[dict[str, Any]]


class ResultRow(Base):
    __tablename__ = "results"

    id: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[str] = mapped_column(index=True)
    case: Mapped[str] = mapped_column("case_key")
    purpose: Mapped[str]
    night: Mapped[date] = mapped_column(index=True)
    host: Mapped[str]
    gpu: Mapped[str]
    environment: Mapped[str]
    variant: Mapped[str]
    suite: Mapped[str]
    model: Mapped[str]
    status: Mapped[str]
    detail: Mapped[str | None]
    started_at: Mapped[datetime]
    finished_at: Mapped[datetime]
    fingerprint_id: Mapped[str] = mapped_column(ForeignKey("fingerprints.id"))
    # The rest of the Result: its job, runs and facts.
    document: Mapped[dict[str, Any]] = mapped_column(deferred=True)
    # Its PairPosition, if it has one.
    experiment: Mapped[str | None]
    pair: Mapped[int | None]
    side: Mapped[str | None]
    side_build: Mapped[str | None]
    cut_short: Mapped[bool] = mapped_column(server_default=false())  # see Result.cut_short
    analysed: Mapped[bool] = mapped_column(server_default=false(), index=True)

    __table_args__ = (Index(None, "case_key", "night"),)


class MeasurementRow(Base):
    __tablename__ = "measurements"

    id: Mapped[int] = mapped_column(RowId, primary_key=True)
    result_id: Mapped[str] = mapped_column(ForeignKey("results.id"), index=True)
    series_id: Mapped[int] = mapped_column(ForeignKey("series.id"))
    night: Mapped[date]
    value: Mapped[float | None]
    status: Mapped[str]
    reason: Mapped[str | None]
    samples: Mapped[list[Any]]
    marks: Mapped[list[Any]]
    runs: Mapped[list[Any]]
    quarantine: Mapped[str | None]  # why the gate keeps it out of every baseline
    excluded: Mapped[str | None]  # why a person does

    __table_args__ = (Index(None, "series_id", "night"),)


class LogRow(Base):
    __tablename__ = "logs"

    result_id: Mapped[str] = mapped_column(ForeignKey("results.id"), primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    gzipped: Mapped[bytes]


class PlannedJob(Base):
    __tablename__ = "planned_jobs"

    id: Mapped[str] = mapped_column(primary_key=True)
    case: Mapped[str] = mapped_column("case_key")
    purpose: Mapped[str]
    night: Mapped[date] = mapped_column(index=True)
    host: Mapped[str]
    planned_at: Mapped[datetime]
    deferred: Mapped[str | None]  # why it was left for another night
    job: Mapped[dict[str, Any]]

    __table_args__ = (Index(None, "case_key", "night"),)
