"""What every reader is told, and what it gives back."""

import datetime as dt
from collections.abc import Iterable, Mapping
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
    default_host: str = UNKNOWN  # no part of an id, so that writing a config changes none
    backends: Mapping[str, str] = field(default_factory=dict)  # of the configured environments

    @property
    def names(self) -> tuple[str | None, ...]:
        return self.host, self.gpu, self.environment, self.variant, self.model


@dataclass(frozen=True)
class ImportedRun:
    """With no `date_from`, the result's dates are placeholders: it can be shown, but not stored."""

    result: Result
    date_from: DateSource | None
    logs: Mapping[str, str] = field(default_factory=dict)  # the text behind each Run.log


@dataclass(frozen=True)
class Reading:
    """One file, already checked. `runs` can be iterated once."""

    format: str
    runs: Iterable[ImportedRun]
    warnings: tuple[str, ...] = ()
