"""Judges pairs whose two sides were measured on different nights."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.history import judge_history
from gpubench_ops.analysis.paired import compare_nights
from gpubench_ops.analysis.suspicion import PRIOR_NOISE
from gpubench_ops.experiments.backfill import findings
from gpubench_ops.records import Job, Point, Result
from gpubench_ops.records.verdict import Change
from gpubench_ops.warehouse.history import HISTORY_ID, read_histories
from gpubench_ops.warehouse.loading import series_key
from gpubench_ops.warehouse.tables.results import Series

_NIGHTS_TO_TRUST_NOISE = 10
_NIGHTS_OF_NOISE = 120
_ANOTHER_NIGHT = timedelta(hours=16)


@dataclass
class Row:
    """One line of the verdict, before it is judged."""

    old_job: Job
    pairs: list[tuple[float, float]] = field(default_factory=list)
    old: list[Result] = field(default_factory=list)
    new: list[Result] = field(default_factory=list)


def _night_noise_pct(session: Session, job: Job, point: Point, min_change_pct: float) -> float:
    history_id = session.scalar(select(HISTORY_ID).where(Series.key == series_key(job, point)))
    nights = read_histories(session, [history_id])[history_id] if history_id else []
    values = [night.value for night in nights if night.value is not None and night.valid][-_NIGHTS_OF_NOISE:]
    seen = judge_history(values, better=point.better, min_change_pct=min_change_pct).noise_pct
    return seen if len(values) >= _NIGHTS_TO_TRUST_NOISE else max(seen, 100 * PRIOR_NOISE)


def _nights_measured(results: Sequence[Result]) -> int:
    """By the clock: a backfill measures many dates in one night, and they all share its noise."""
    moments = sorted(result.started_at for result in results)
    starts = moments[:1]
    for moment in moments:
        if moment - starts[-1] >= _ANOTHER_NIGHT:
            starts.append(moment)
    return len(starts)


def judge_row(session: Session, row: Row, point: Point, min_change_pct: float, alpha: float) -> Change:
    noise = _night_noise_pct(session, row.old_job, point, min_change_pct)
    compare = partial(
        compare_nights,
        row.pairs,
        night_noise_pct=noise,
        better=point.better,
        min_change_pct=min_change_pct,
        old_nights=_nights_measured(row.old),
        new_nights=_nights_measured(row.new),
    )
    judged = compare(alpha=alpha)
    # A wrong "same" misleads less than a wrong "worse", so it needs only the usual 95%.
    if judged.outcome == "undecided" and (lenient := compare(alpha=findings.ALPHA)).outcome == "same":
        judged = lenient
    return findings.change_at(row.old_job, point, row.pairs, judged, noise)
