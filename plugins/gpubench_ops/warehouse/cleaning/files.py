"""Cleans the files that an earlier release left in the state folder. Each host does so once, for its own."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from gpubench_ops.errors import InputError
from gpubench_ops.filelock import lock
from gpubench_ops.home import home, state_folder, write_atomically
from gpubench_ops.runner.attempt import RESULT_FILE
from gpubench_ops.runner.concealing import mask_file
from gpubench_ops.warehouse.cleaning.known_secrets import KnownSecrets
from gpubench_ops.warehouse.cleaning.rows import clean_rows, drop_old_rows
from gpubench_ops.warehouse.connection import (
    WarehouseUnavailable,
    WarehouseUnusable,
    connect,
    holds_secrets,
    revision_of,
    sqlite_url,
)

log = logging.getLogger(__name__)

_DONE = ".cleaned"
_WRITTEN_ABOUT_RESULTS = (
    *("reports/**/*", "verdicts/*", "unreadable/**/*", "airflow/logs/**/*.log"),
    *("builds/done/*/build.json", "builds/failed/*", "plans/*.date", "spool-problems.json"),
)


def mark_as_uncleaned() -> None:
    (home() / _DONE).unlink(missing_ok=True)


def _clean_backup(path: Path, secrets: KnownSecrets) -> None:
    try:
        with closing(connect(sqlite_url(path))) as backup, _keeping_its_age(path):
            if holds_secrets(revision_of(backup)):
                with backup.writing() as session:
                    clean_rows(session.connection(), secrets)
                drop_old_rows(backup)
    except WarehouseUnusable as error:  # no later try would do better
        log.warning("%s. It may hold secrets, so delete it", error)


@contextmanager
def _keeping_its_age(path: Path) -> Iterator[None]:
    """Retention goes by the times of a file and of its folder."""
    times = {one: one.stat() for one in (path, path.parent)}
    yield
    for one, then in times.items():
        os.utime(one, ns=(then.st_atime_ns, then.st_mtime_ns))


def clean_state_folder_once(secrets: KnownSecrets) -> None:
    if (done := home() / _DONE).exists():
        return
    try:
        with lock(state_folder() / ".cleaning.lock"):
            if not done.exists():
                _clean_state_folder(secrets)
                done.touch()
    except (OSError, InputError, WarehouseUnavailable) as error:  # the next command tries again
        log.warning("Older files in %s may still hold secrets: %s", home(), error)


def _clean_state_folder(secrets: KnownSecrets) -> None:
    """The results go last: until they are cleaned, a second try can learn the secrets from them again."""
    results = [path for path in home().glob(f"results/*/{RESULT_FILE}") if _learn(path, secrets)]
    for path in home().glob("backups/gpubench-*-format-*.db"):
        _clean_backup(path, secrets)
    if mask := secrets.mask():
        log.info("Taking secrets out of the older files in %s", home())
        for path in (path for pattern in _WRITTEN_ABOUT_RESULTS for path in home().glob(pattern)):
            with suppress(OSError), _keeping_its_age(path):
                mask_file(path, mask)
    for path in results:
        with suppress(FileNotFoundError):  # it was pruned meanwhile
            _clean_result(path, secrets)


def _learn(path: Path, secrets: KnownSecrets) -> bool:
    """Tells whether the file could be read as a result. A damaged one must not keep the warehouse shut."""
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        document = json.loads(path.read_bytes())
        secrets.fingerprint(secrets.of(document["job"])[0], document["fingerprint"])
        return True
    return False


def _clean_result(path: Path, secrets: KnownSecrets) -> None:
    document = json.loads(path.read_bytes())
    concealer, mask = secrets.of(document["job"])
    for other in path.parent.glob("*.log"):
        with _keeping_its_age(other):
            mask_file(other, mask)
    with _keeping_its_age(path):
        path.with_name("job.json").unlink(missing_ok=True)
        if (cleaned := concealer.result(document, mask)) != document:
            write_atomically(path, json.dumps(cleaned, indent=1))
