"""Points that failed three nights running rest, so that a hanging case does not eat every night."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.records import Job, Point, Status
from gpubench_ops.records.history import Night
from gpubench_ops.warehouse.history import HISTORY_ID, read_fingerprint, read_histories
from gpubench_ops.warehouse.loading import series_key
from gpubench_ops.warehouse.tables.results import Series

NIGHTS_RUNNING = 3
RETRY_AFTER_DAYS = 7
_HANGS = (Status.TIMEOUT, Status.DEVICE_LOST)
_WORTH_A_RETRY = ("driver", "image")


@dataclass(frozen=True)
class Rested:
    job: Job  # without the points that rest; it may have none left
    reason: str | None


def is_known_failure(history: Sequence[Night]) -> bool:
    recent = history[-NIGHTS_RUNNING:]
    return len(recent) == NIGHTS_RUNNING and all(night.failed for night in recent)


def rest_known_failures(session: Session, job: Job, fingerprint_now: Callable[[], dict[str, str]]) -> Rested:
    keys = {series_key(job, point): point for point in job.points}
    ids = {
        keys[key]: id_
        for key, id_ in session.execute(select(Series.key, HISTORY_ID).where(Series.key.in_(keys)))
    }
    stored = read_histories(session, list(ids.values()))
    # A build that failed says nothing of the case, and tomorrow's commit may build.
    histories = {
        point: [
            night for night in stored[id_] if night.night < job.night and night.status != Status.BUILD_FAILED
        ]
        for point, id_ in ids.items()
    }
    known = [point for point, history in histories.items() if is_known_failure(history)]

    def is_due(point: Point) -> bool:
        last = histories[point][-1]
        then, now = read_fingerprint(session, last.fingerprint_id), fingerprint_now()
        changed = any(now.get(name) and now.get(name) != then.get(name) for name in _WORTH_A_RETRY)
        # What once ran may be fixed any night, and only a hang is dear to try.
        has_run = any(night.value is not None for night in histories[point])
        may_be_fixed = (has_run or last.status == Status.WRONG_OUTPUT) and last.status not in _HANGS
        return changed or may_be_fixed or (job.night - last.night).days >= RETRY_AFTER_DAYS

    resting = [point for point in known if not is_due(point)]
    # A point that is read off the same process has had no value either, and would bring the failure back.
    labels = {point.label for point in resting}
    unmeasured = {point for point, history in histories.items() if history and history[-1].value is None}
    points = tuple(p for p in job.points if p not in resting and not (p.label in labels and p in unmeasured))
    if resting and not any(point.watched for point in points):
        points = ()
    reason = (
        f"known failure ({histories[resting[0]][-1].status}): retried weekly, or on a new driver or image"
        if resting
        else None
    )
    return Rested(job.replace(points=points, known_failures=tuple(known)), reason)
