"""Frees the disk of old logs, traces and builds, in the warehouse and on this machine."""

import logging
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.needs import needed_builds, needed_results
from gpubench_ops.config import Config
from gpubench_ops.config.schema import RetentionConfig
from gpubench_ops.errors import TemporaryError
from gpubench_ops.home import home
from gpubench_ops.host import locks
from gpubench_ops.llama.build import cache as build_cache
from gpubench_ops.records import Place, Purpose, Record, utc_now
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.loading import known_ids
from gpubench_ops.warehouse.retention import remove_logs, remove_traces
from gpubench_ops.warehouse.tables.results import FingerprintRow, ResultRow

log = logging.getLogger(__name__)

_SCRATCH_KEPT = timedelta(days=2)  # longer than any window: only a killed job's is that old
_COMPARED_NIGHTS = 2


class Pruned(Record):
    """How many went: results' logs and traces in the warehouse, and the rest on this machine."""

    logs: int
    traces: int
    result_folders: int
    builds: int
    other_files: int


def prune(settings: RetentionConfig, warehouse: Warehouse, *, dry_run: bool = False) -> Pruned:
    now = utc_now()
    logs_before, traces_before, builds_before = (
        now - timedelta(days=days)
        for days in (settings.logs_days, settings.traces_days, settings.builds_days)
    )
    old_folders = _unchanged_since(logs_before, "results/*")
    with warehouse.reading() as session:
        needed = needed_results(session)
        # A folder that this warehouse lacks, as after a restore, is the result's only copy.
        expendable = known_ids(session, [folder.name for folder in old_folders]) - needed
        commits = needed_builds(session) | _latest_commits(session)
    others = _unchanged_since(logs_before, "reports/*") + _unchanged_since(now - _SCRATCH_KEPT, "scratch/*")
    others += _unchanged_since(logs_before, "airflow/logs/dag_id=*/run_id=*", "airflow/logs/dag_processor/2*")
    # Files go first: on a full disk, even deleting rows needs room.
    return Pruned(
        result_folders=_remove([folder for folder in old_folders if folder.name in expendable], dry_run),
        other_files=_remove(others, dry_run),
        builds=_remove_builds(builds_before, commits, dry_run),
        logs=remove_logs(warehouse, logs_before, needed, dry_run=dry_run),
        traces=remove_traces(warehouse, traces_before, needed, dry_run=dry_run),
    )


def prune_after_night(config: Config, warehouse: Warehouse) -> None:
    try:
        pruned = prune(config.retention, warehouse)
    except Exception as error:  # tidying must not keep a night's results from being analysed
        log.warning("Nothing more was pruned tonight: %r", error)
        return
    if removed := [f"{name.replace('_', ' ')}: {count}" for name, count in pruned if count]:
        log.info("Pruned %s", ", ".join(removed))


def _latest_commits(session: Session) -> set[str]:
    """Each host's last night is confirmed against the one before, even after a long pause."""
    nightly = ResultRow.purpose == Purpose.NIGHTLY.value
    built = select(FingerprintRow.build).join(ResultRow).where(nightly, FingerprintRow.build.is_not(None))
    commits: set[str | None] = set()
    for host in session.scalars(select(ResultRow.host).where(nightly).distinct()).all():
        own = built.where(ResultRow.host == host).distinct()
        nights = (
            own.with_only_columns(ResultRow.night).order_by(ResultRow.night.desc()).limit(_COMPARED_NIGHTS)
        )
        commits.update(session.scalars(own.where(ResultRow.night.in_(session.scalars(nights).all()))))
    return set(filter(None, commits))


def _unchanged_since(moment: datetime, *patterns: str) -> list[Path]:
    paths = (path for pattern in patterns for path in home().glob(pattern))
    return [path for path in paths if _all_older([path], moment) and _all_older(path.rglob("*"), moment)]


def _all_older(paths: Iterable[Path], moment: datetime) -> bool:
    try:
        return all(path.lstat().st_mtime < moment.timestamp() for path in paths)
    except FileNotFoundError:  # so somebody is at work in there
        return False


def _remove(paths: Sequence[Path], dry_run: bool) -> int:
    if dry_run:
        return len(paths)
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)  # a container's root may own some of it
        else:
            path.unlink(missing_ok=True)
    return sum(not path.exists() for path in paths)


def _unused_builds(before: datetime, commits: set[str]) -> list[Path]:
    old = _unchanged_since(
        before,
        "builds/done/*",
        "builds/work/*",
        "builds/failed/*",
        "builds/kept/*",
        "builds/snapshots/*.tar.gz",
    )
    # A snapshot of uncommitted changes cannot be made again, so it stays as long as its build.
    in_use = {build_cache.commit_of(entry) for entry in home().glob("builds/done/*") if entry not in old}
    return [
        entry
        for entry in old
        if build_cache.commit_of(entry) not in (commits | in_use if entry.is_file() else commits)
    ]


def _remove_builds(before: datetime, commits: set[str], dry_run: bool) -> int:
    def give_up() -> None:
        raise TemporaryError("a job is running")

    if dry_run or not _unused_builds(before, commits):
        return len(_unused_builds(before, commits))
    with suppress(TemporaryError), locks.hold([], whole_host=True, place=Place(), waiting=give_up):
        removed = _remove(_unused_builds(before, commits), dry_run)
        build_cache.sweep_libraries()
        return removed
    log.info("A job is running, so old builds stay until next time")
    return 0
