"""What every reader is told, and what it gives back."""

import datetime as dt
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gpubench_ops.records import Direction, Result
from gpubench_ops.warehouse.joining import UNKNOWN

DateSource = Literal["contents", "path", "option"]

THROUGHPUT_SUITE = "gdn"
# Nobody knows whether an imported load was cold or warm, so it never joins the live suite's series.
LOAD_SUITE = "imported_load_time"
OTHER_SUITE = "imported"


@dataclass(frozen=True)
class ImportOptions:
    """A name given here overrides the files' own. The date is only for files that have none."""

    host: str | None = None
    gpu: str | None = None
    environment: str | None = None
    variant: str | None = None
    model: str | None = None
    date: dt.date | None = None
    columns: Mapping[str, str] = field(default_factory=dict)  # our name for a column, and the table's
    params: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    better: Direction | None = None
    guess_names: bool = False
    default_host: str = UNKNOWN  # no part of an id, so that writing a config changes none
    backends: Mapping[str, str] = field(default_factory=dict)  # of the configured environments

    @property
    def names(self) -> tuple[str | None, ...]:
        return self.host, self.gpu, self.environment, self.variant, self.model

    @property
    def given_names(self) -> list[str]:
        flags = ("--host", "--gpu", "--env", "--variant", "--model", "--date", "--guess-names")
        values = (*self.names, self.date, self.guess_names or None)
        return [flag for flag, value in zip(flags, values, strict=True) if value is not None]

    @property
    def given_for_tables(self) -> list[str]:
        given = {
            "--column": self.columns,
            "--param": self.params,
            "--ignore": self.ignore,
            "--better": self.better,
        }
        return [flag for flag, value in given.items() if value]


@dataclass(frozen=True)
class ImportedRun:
    """With no `date_from`, the result's dates are placeholders: it can be shown, but not stored."""

    result: Result
    date_from: DateSource | None
    logs: Mapping[str, str] = field(default_factory=dict)  # the text behind each Run.log


@dataclass(frozen=True)
class Reading:
    """One file, already checked. A table's `runs` can be iterated once."""

    format: str
    runs: Iterable[ImportedRun]
    warnings: tuple[str, ...] = ()
    kind: Literal["log", "table", "result"] = "log"
    subjects: frozenset[tuple[str, str, str]] = frozenset()  # its runs' hosts, environments and models
    fallbacks: frozenset[str] = frozenset()  # of the options `date` and `better`, those that it needed

    @classmethod
    def of_log(cls, format: str, runs: Sequence[ImportedRun], warnings: Iterable[str] = ()) -> "Reading":
        jobs = (run.result.job for run in runs)
        return cls(
            format,
            runs,
            tuple(warnings),
            subjects=frozenset((job.host, job.environment.name, job.model.name) for job in jobs),
            fallbacks=frozenset("date" for run in runs if run.date_from == "option"),
        )
