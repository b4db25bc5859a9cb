"""What a host's last `gpubench baseline` measured, so that a backfill asks the same of the new driver."""

import logging
from datetime import date, timedelta
from pathlib import Path

from pydantic import AwareDatetime, ValidationError

from gpubench_ops.experiments.choice import Choice
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.records import Record, utc_now

log = logging.getLogger(__name__)

_GOOD_FOR = timedelta(days=30)  # as far back as any comparison looks


class Baseline(Record):
    taken_at: AwareDatetime
    nights: tuple[date, ...]
    choice: Choice
    # Both by case.
    labels: dict[str, str]
    stacks: dict[str, dict[str, str]]


def _path(host: str) -> Path:
    return state_folder("backfills") / f"{host}.baseline"


def keep_baseline(host: str, baseline: Baseline) -> None:
    write_atomically(_path(host), baseline.model_dump_json(), mode=0o600)


def last_baseline(host: str) -> Baseline | None:
    if not _path(host).exists():
        return None
    try:
        baseline = Baseline.model_validate_json(_path(host).read_bytes())
    except ValidationError:
        log.warning("%s cannot be read, so the host counts as having no baseline", _path(host))
        return None
    return baseline if utc_now() - baseline.taken_at <= _GOOD_FOR else None
