"""One history as the detector sees it, and what can be found in it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import pairwise
from typing import Literal

from sqlalchemy.orm import Session

from gpubench_ops.analysis.attribution import Cause, changed_fields
from gpubench_ops.analysis.scale import Better
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.records import Job, Metric, Purpose
from gpubench_ops.records.commits import SNAPSHOT_PREFIX
from gpubench_ops.warehouse.history import Night, read_fingerprint
from gpubench_ops.warehouse.results import point_of
from gpubench_ops.warehouse.tables.alerts import AlertMember, Rerun
from gpubench_ops.warehouse.tables.results import ResultRow, Series

Kind = Literal["regression", "improvement", "failure", "missing", "budget"]
Changes = dict[str, tuple[str, str]]

_ROUTINE_SHARE = 0.5
_ROUTINE_AT_LEAST = 4
_RECENT_POINTS = 30
_BROKEN_PAIRS = 2


@dataclass(frozen=True)
class Finding:
    """Something to alert on in one series. `evidence` says what the verdict rests on."""

    kind: Kind
    first_bad: Night
    last_good: Night | None
    evidence: str
    cause: Cause = "unknown"
    changed: Changes = field(default_factory=dict)
    baseline: float | None = None
    change_pct: float | None = None
    low_pct: float | None = None
    high_pct: float | None = None
    level_since: date | None = None
    status: str | None = None
    provisional: bool = False
    rerunnable: bool = False


@dataclass(frozen=True)
class Suspect:
    """Not to be told to anyone yet.

    - pair: run the last good build beside the new one.
    - rerun: run the new one again, there being no old build to run.
    - retry: run a case that failed again.
    - wait: later nights must agree.
    """

    next_step: Literal["pair", "rerun", "retry", "wait"]
    first_bad: Night
    new: Night
    good: Night | None = None
    change_pct: float | None = None


class Lookups:
    """Fingerprints and jobs, each read once."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._fingerprints: dict[str, dict[str, str]] = {}
        self._jobs: dict[str, Job] = {}

    def fingerprint(self, night: Night) -> dict[str, str]:
        if night.fingerprint_id not in self._fingerprints:
            self._fingerprints[night.fingerprint_id] = read_fingerprint(self._session, night.fingerprint_id)
        return self._fingerprints[night.fingerprint_id]

    def job(self, night: Night) -> Job:
        if night.result_id not in self._jobs:
            row = self._session.get_one(ResultRow, night.result_id)
            self._jobs[night.result_id] = Job.model_validate(row.document["job"])
        return self._jobs[night.result_id]


@dataclass
class Watched:
    series: Series
    nights: Sequence[Night]  # every attempt's night, failed and quarantined ones too
    baseline_from: date | None
    members: Sequence[AlertMember]  # its part in alerts, past ones too
    reruns: Sequence[Rerun]
    lookups: Lookups
    settings: AlertSettings
    alpha: float

    @cached_property
    def metric(self) -> Metric:
        return self.settings.metric(point_of(self.series))

    @property
    def min_change_pct(self) -> float:
        """The larger of the metric's two limits, as a share of the series' size."""
        size = abs(self.values[0]) if self.values else 0
        return max(self.metric.min_change_pct, 100 * self.metric.min_change / size if size else 0)

    @cached_property
    def points(self) -> list[Night]:
        since = self.baseline_from or date.min
        return [night for night in self.nights if night.valid and night.night >= since]

    @cached_property
    def values(self) -> list[float]:
        return [point.value for point in self.points if point.value is not None]

    @property
    def better(self) -> Better:
        return self.metric.better

    @property
    def is_live(self) -> bool:
        return self.nights[-1].purpose != Purpose.IMPORTED

    def members_of(self, kind: Kind, *, standing: bool) -> list[AlertMember]:
        return [m for m in self.members if m.alert.kind == kind and not (standing and m.resolved_date)]

    def changes(self, old: Night, new: Night) -> Changes:
        return changed_fields(self.lookups.fingerprint(old), self.lookups.fingerprint(new))

    @cached_property
    def routine_fields(self) -> set[str]:
        """Those that change most nights, as a nightly build does. One more such change is no evidence."""
        steps = list(pairwise(self.points[-_RECENT_POINTS:]))
        counts = Counter(name for old, new in steps for name in self.changes(old, new))
        return {
            name
            for name, count in counts.items()
            if count >= max(_ROUTINE_AT_LEAST, _ROUTINE_SHARE * len(steps))
        }

    def notable(self, changed: Mapping[str, object]) -> set[str]:
        return set(changed) - self.routine_fields

    def can_rerun(self, old: Night, new: Night) -> bool:
        """Whether these nights had different builds, and today's machine can run both."""
        if new.purpose == Purpose.IMPORTED or "build" not in self.changes(old, new):
            return False
        recipe = self.lookups.job(new).environment.recipe
        if recipe is None:
            return False
        tried = [
            r for r in self.reruns if (r.good_result_id, r.new_result_id) == (old.result_id, new.result_id)
        ]
        broken = sum(rerun.old is None or rerun.new is None for rerun in tried)
        if broken >= max(_BROKEN_PAIRS, len(tried) / 2):
            return False
        return self.lookups.fingerprint(old)["build"].startswith(SNAPSHOT_PREFIX) or not recipe.source.archive
