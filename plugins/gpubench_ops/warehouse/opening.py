"""Opens the warehouse. It is created on first use, and an older release's is backed up and then upgraded."""

import logging
from contextlib import suppress
from pathlib import Path

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError, StatementError

from gpubench_ops.config import Config
from gpubench_ops.errors import InputError
from gpubench_ops.filelock import lock
from gpubench_ops.home import state_folder
from gpubench_ops.records import content_id, new_id, utc_now
from gpubench_ops.warehouse.cleaning.files import clean_state_folder_once, mark_as_uncleaned
from gpubench_ops.warehouse.cleaning.known_secrets import KnownSecrets
from gpubench_ops.warehouse.cleaning.rows import drop_old_rows
from gpubench_ops.warehouse.connection import (
    Warehouse,
    WarehouseUnavailable,
    WarehouseUnusable,
    connect,
    holds_secrets,
    known_revisions,
    migrating,
    revision_in,
    revision_of,
    run_migrations,
    warehouse_url,
)

log = logging.getLogger(__name__)


def open_warehouse(config: Config | None = None) -> Warehouse:
    """$GPUBENCH_WAREHOUSE comes first, then the config's URL, then SQLite in the state folder.

    The URL comes with its config, because an upgrade hashes for good the variables that the config does not show.
    """
    warehouse = connect(warehouse_url(config.warehouse_url if config else None))
    _refuse_if_emptied(warehouse)
    try:
        revision = revision_of(warehouse)
    except DBAPIError as error:
        raise WarehouseUnusable(f"{warehouse.name} cannot be read as a warehouse: {error.orig}") from None
    secrets = KnownSecrets(config)
    if _is_behind(warehouse, revision):
        _upgrade(warehouse, secrets)
    clean_state_folder_once(secrets)
    return warehouse


def _is_behind(warehouse: Warehouse, revision: str | None) -> bool:
    known = known_revisions()
    if revision is not None and revision not in known:
        raise WarehouseUnusable(
            f"{warehouse.name} was written by a newer gpubench (format {revision}): upgrade this one"
        )
    return revision != known[-1]


def _upgrade(warehouse: Warehouse, secrets: KnownSecrets) -> None:
    """The backup and the migration share one writer's turn, so no row comes between them."""
    with migrating(warehouse) as connection:
        revision = revision_in(connection)  # another process may have had its turn first
        if not _is_behind(warehouse, revision):
            return
        backup = _back_up(warehouse, connection, revision) if revision else None
        try:
            if backup and holds_secrets(revision):
                mark_as_uncleaned()  # the backup is cleaned afterwards, when no other writer waits
            run_migrations(connection, secrets=secrets)
        except BaseException:
            if backup:  # nothing has changed, and each later try would add one more
                backup.unlink(missing_ok=True)
            raise
    if holds_secrets(revision):
        drop_old_rows(warehouse)
    if backup:
        log.warning("Upgraded %s. Its backup from before the upgrade is %s", warehouse.name, backup)


def _back_up(warehouse: Warehouse, connection: Connection, revision: str) -> Path:
    from gpubench_ops.warehouse.backup import write_backup  # it imports Alembic, which is slow

    folder = state_folder() / "backups"
    path = folder / f"gpubench-{utc_now():%Y-%m-%d-%H%M%S}-format-{revision}-{new_id()[:6]}.db"
    log.info("%s has an older format. Backing it up in %s, before upgrading it", warehouse.name, folder)
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_backup(connection, path)
    except (OSError, InputError, WarehouseUnavailable, StatementError) as error:
        warehouse.check()  # the fault may be the warehouse's own
        cause = str(getattr(error, "orig", None) or getattr(error.__cause__, "orig", error)).partition("\n")[
            0
        ]
        raise WarehouseUnusable(
            f"{warehouse.name} was not upgraded, since its backup cannot be written in {folder}: {cause}."
            " Make that a folder, or a link to one, that this user can write and that has room for the whole warehouse"
        ) from error
    return path


def _refuse_if_emptied(warehouse: Warehouse) -> None:
    """SQLite takes a file of no bytes for a new database, which would hide the loss of every night so far."""
    url = warehouse.engine.url
    if url.get_backend_name() != "sqlite" or not url.database:
        return
    path = Path(url.database).absolute()
    seen = state_folder("cache", "warehouses") / content_id(str(path))
    with lock(state_folder() / ".warehouse.lock"):
        if not path.exists():
            warehouse.set_journal("WAL")  # gives it its first bytes, before another process can look
        elif not path.stat().st_size and (seen.exists() or path == state_folder() / "warehouse.db"):
            raise WarehouseUnusable(
                f"{path} has been cut to 0 bytes: restore a backup, or delete it to start anew"
            )
        with suppress(OSError):
            seen.touch()
