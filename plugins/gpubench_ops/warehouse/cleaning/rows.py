"""Cleans a warehouse's rows. It takes any format so far, since the backup before an upgrade keeps its old one."""

import gzip
import logging
from itertools import product
from typing import Any

from sqlalchemy import JSON, Connection, RowMapping, Text, select

from gpubench_ops.analysis.attribution import cause_signature
from gpubench_ops.host.privacy.mask import Mask
from gpubench_ops.records import Status, content_id
from gpubench_ops.runner.concealing import Document
from gpubench_ops.warehouse.cleaning.known_secrets import KnownSecrets
from gpubench_ops.warehouse.connection import Warehouse
from gpubench_ops.warehouse.rewriting import Rewriter

log = logging.getLogger(__name__)

# The tables that repeat jobs, fingerprints' fields or programs' output, besides those of the results themselves.
_TELLING = (
    *("planned_jobs", "backfill_dates", "alerts", "alert_members", "acceptances", "watches", "steps"),
    *("bisections", "messages", "deliveries", "verdicts", "vram_formulas", "conv_versions"),
)
# Only sentences are masked. A name that happens to equal a variable's value must stay, or its history would end.
_PROSE = {"title", "body", "evidence", "reason", "error", "notes", "conclusion", "deferred", "refusals"}
_PROSE |= {"ended_by", "partly_mended", "reasons"}
_OF_FINGERPRINTS = {"changed", "machine"}


def clean_rows(connection: Connection, secrets: KnownSecrets) -> None:
    """Cleans them inside the caller's transaction. `drop_old_rows` follows it."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("PRAGMA secure_delete = ON")
    cleaner = _Cleaner(connection, secrets)
    cleaner.clean_results()
    cleaner.clean_the_rest()


def drop_old_rows(warehouse: Warehouse) -> None:
    """Rewrites the database's files, where rows stay readable after they are changed or deleted."""
    is_sqlite = warehouse.engine.dialect.name == "sqlite"
    tables = ", ".join(("results", "fingerprints", "measurements", "logs", *_TELLING))
    # PostgreSQL's planner keeps samples of each column's values.
    in_postgres = [f"VACUUM (FULL, ANALYZE) {tables}", "VACUUM FULL pg_catalog.pg_statistic"]
    statements = ["VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"] if is_sqlite else in_postgres
    with warehouse.engine.connect() as connection:
        # Past SQLAlchemy, which begins a transaction. No VACUUM runs inside one.
        raw: Any = connection.connection.driver_connection
        connection.detach()
        try:
            if not is_sqlite:
                raw.autocommit = True
            for statement in statements:
                raw.execute(statement)
        except warehouse.engine.dialect.loaded_dbapi.Error as error:
            log.warning(
                "%s may still hold secrets in its free space (%s). Run this in it: %s",
                *(warehouse.name, str(error).partition("\n")[0], "; ".join(statements)),
            )


class _Cleaner(Rewriter):
    def __init__(self, connection: Connection, secrets: KnownSecrets) -> None:
        super().__init__(connection)
        self._secrets = secrets

    def clean_results(self) -> None:
        results, measurements, logs = (self.tables[name] for name in ("results", "measurements", "logs"))
        fingerprints = {row["id"]: row for row in self.rows(self.tables["fingerprints"])}
        fields = {id_: row["fields"] for id_, row in fingerprints.items()}
        for row in self.rows(results, results.c.purpose != "imported"):
            concealer, mask = self._secrets.of(row["document"]["job"])
            id_ = row["fingerprint_id"]
            fields[id_] = self._secrets.fingerprint(concealer, fields[id_])
            document = concealer.result(row["document"], mask)
            self.update(results, row, {"document": document, "detail": row["detail"] and mask(row["detail"])})
            if not mask:
                continue
            failed = measurements.c.result_id == row["id"], measurements.c.reason.is_not(None)
            for one in self.rows(measurements, *failed):
                self.update(measurements, one, {"reason": mask(one["reason"])})
            for one in self.rows(logs, logs.c.result_id == row["id"]):
                text = gzip.decompress(one["gzipped"])
                if (masked := mask.over_bytes(text)) != text:
                    self.update(logs, one, {"gzipped": gzip.compress(masked, 6)})
        for id_, row in fingerprints.items():
            if fields[id_] != row["fields"]:
                self._replace_fingerprint(row, fields[id_])

    def _replace_fingerprint(self, old: RowMapping, fields: Document) -> None:
        """Its id is a plain hash of its fields, against which guesses could be tried."""
        table, id_ = self.tables["fingerprints"], content_id(fields)
        if not self.connection.scalar(select(table.c.id).where(table.c.id == id_)):
            self.connection.execute(table.insert().values({**old, "id": id_, "fields": fields}))
        for key in (
            key for other in self.tables.values() for key in other.foreign_keys if key.references(table)
        ):
            self.connection.execute(
                key.parent.table.update().where(key.parent == old["id"]).values({key.parent: id_})
            )
        self.connection.execute(table.delete().where(table.c.id == old["id"]))

    def clean_the_rest(self) -> None:
        mask = self._secrets.mask()
        for table in (self.tables[name] for name in _TELLING if name in self.tables):
            columns = [column.name for column in table.c if isinstance(column.type, JSON | Text)]
            for row in self.rows(table):
                values = {name: self._cleaned(row[name], {name}, mask) for name in columns}
                if table.name == "alerts" and values["changed"] != row["changed"]:
                    values["signature"] = self._signed_anew(row, values["changed"])
                self.update(table, row, values)

    def _cleaned(self, value: Any, keys: set[str], mask: Mask) -> Any:
        """`keys` are the column and the keys that lead to the value."""
        if isinstance(value, dict) and {"host", "night", "environment", "purpose"} <= value.keys():
            return self._secrets.of(value)[0].job()
        if isinstance(value, dict):
            return {key: self._cleaned(item, keys | {key}, mask) for key, item in value.items()}
        if isinstance(value, list):
            return [self._cleaned(item, keys, mask) for item in value]
        if isinstance(value, str) and keys & _OF_FINGERPRINTS:
            return self._secrets.fields.get(value, value)
        return mask(value) if isinstance(value, str) and keys & _PROSE else value

    def _signed_anew(self, alert: RowMapping, changed: Document) -> str:
        """Returns the hash of its cause's new values, so that the next verdict finds this alert and opens no other."""
        members = self.tables["alert_members"]
        hosts = {member["host"] for member in self.rows(members, members.c.alert_id == alert["id"])}
        # One that none of these gives was not made of the fields that were cleaned.
        known = (
            cause_signature(alert["kind"], status, alert["cause"], changed, host)
            for status, host in product([None, *Status], hosts)
            if cause_signature(alert["kind"], status, alert["cause"], alert["changed"], host)
            == alert["signature"]
        )
        return next(known, str(alert["signature"]))
