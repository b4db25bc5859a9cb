"""Finds the logs that release 0.1.0 imported and read in another way. Their ids differ, so they would double."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from sqlalchemy import select

from gpubench_ops.importers.log_run import READER
from gpubench_ops.importers.reading import ImportedRun
from gpubench_ops.records import Purpose
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import read_log
from gpubench_ops.warehouse.tables.results import LogRow, ResultRow


class _Earlier(NamedTuple):
    id: str
    log: str


def _lines(text: str) -> set[str]:
    return set(filter(None, map(str.strip, text.split("\n"))))


class EarlierImports:
    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse

    @cached_property
    def _by_clue(self) -> dict[object, list[_Earlier]]:
        """A file may have been moved or renamed since, so its name and its night each lead to it."""
        facts = ResultRow.document["facts"]
        columns = (
            ResultRow.id,
            LogRow.name,
            facts["imported_from"].as_string(),
            ResultRow.night,
            ResultRow.environment,
        )
        query = (
            select(*columns, ResultRow.status).join(LogRow).where(ResultRow.purpose == Purpose.IMPORTED.value)
        )
        found: dict[object, list[_Earlier]] = {}
        with self._warehouse.reading() as session:
            for id_, log, source, night, environment, status in session.execute(
                query.where(facts[READER].as_integer().is_(None))
            ):
                # One failure's few lines can be in any other log too.
                clues = [source, (night, _name(source)), *[(night, environment)] * (status == "ok")]
                for clue in clues:
                    found.setdefault(clue, []).append(_Earlier(id_, log))
        return found

    def read_otherwise(self, runs: Sequence[ImportedRun]) -> set[str]:
        """Returns the ids of earlier results that came from these runs' lines, and are none of these runs."""
        clues: set[object] = set()
        for result in (run.result for run in runs):
            source, night = str(result.facts["imported_from"]), result.job.night
            clues |= {source, (night, _name(source)), (night, result.job.environment.name)}
        own = {run.result.id for run in runs}
        rivals = {one for clue in clues for one in self._by_clue.get(clue, ()) if one.id not in own}
        lines = _lines("\n".join(text for run in runs for text in run.logs.values())) if rivals else set()
        with self._warehouse.reading() as session:
            logs = {one.id: _lines(read_log(session, one.id, one.log) or "") for one in rivals}
        return {id_ for id_, earlier in logs.items() if earlier and earlier <= lines}


def _name(source: str | None) -> str:
    return (source or "").rpartition("/")[2]
