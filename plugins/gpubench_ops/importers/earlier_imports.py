"""Finds the logs that were imported before and read in another way. Their ids differ, so they would double."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from sqlalchemy import select

from gpubench_ops.importers.file_names import storable
from gpubench_ops.importers.log_run import READER, READER_VERSION
from gpubench_ops.importers.reading import ImportedRun
from gpubench_ops.records import Purpose
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.guesses import BY_BACKEND, GUESSED
from gpubench_ops.warehouse.results import read_log
from gpubench_ops.warehouse.tables.results import LogRow, ResultRow


class _Earlier(NamedTuple):
    id: str
    log: str
    subject: tuple[object, ...] | None  # if more rows of the same could take its place


def _lines(text: str) -> set[str]:
    return set(filter(None, map(str.strip, text.split("\n"))))


class EarlierImports:
    """Those of earlier releases, and those that were stored before anybody gave their names."""

    def __init__(self, warehouse: Warehouse) -> None:
        self._warehouse = warehouse
        self._lines_of = lru_cache(256)(self._read_lines)

    @cached_property
    def _by_clue(self) -> dict[object, list[_Earlier]]:
        """A file may have been moved or renamed since, so its name and its night each lead to it."""
        row = ResultRow
        names = row.night, row.environment, row.host, row.gpu, row.variant, row.model
        query = select(row.id, LogRow.name, row.document["facts"], row.status, *names)
        found: dict[object, list[_Earlier]] = {}
        with self._warehouse.reading() as session:
            for id_, log, facts, status, night, environment, *rest in session.execute(
                query.join(LogRow).where(row.purpose == Purpose.IMPORTED.value)
            ):
                facts = facts or {}
                if facts.get(READER) == READER_VERSION and not (facts.get(BY_BACKEND) or facts.get(GUESSED)):
                    continue
                source = facts.get("imported_from")
                clues = [source, (night, _name(source))]
                # One failure's few lines can be in any other log too.
                clues += [(night, environment)] * (status == "ok")
                clues += [("undated", _name(source))] * (facts.get("date_from") != "contents")
                subject = (night, environment, *rest) if status == "ok" and READER in facts else None
                for clue in clues:
                    found.setdefault(clue, []).append(_Earlier(id_, log, subject))
        return found

    def _read_lines(self, earlier: _Earlier) -> set[str]:
        with self._warehouse.reading() as session:
            return _lines(read_log(session, earlier.id, earlier.log) or "")

    def came_from(self, path: Path) -> bool:
        return storable(path.absolute()) in self._by_clue

    def read_otherwise(self, runs: Sequence[ImportedRun], *, grown_too: bool = False) -> set[str]:
        """Returns the ids of earlier results that came from these runs' lines, and are none of these runs.

        A log that has only grown is no double: its longer run takes that night's place.
        """
        clues: set[object] = set()
        for run in runs:
            source, job = str(run.result.facts["imported_from"]), run.result.job
            clues |= {source, (job.night, _name(source)), (job.night, job.environment.name)}
            clues |= {("undated", _name(source))} if run.date_from == "contents" else set()
            if run.result.status.is_failure:  # releases stored it from its stderr alone
                clues.add(str(Path(source).with_suffix(".log")))
        own = {run.result.id for run in runs}
        rivals = {one for clue in clues for one in self._by_clue.get(clue, ()) if one.id not in own}
        lines = _lines("\n".join(text for run in runs for text in run.logs.values())) if rivals else set()
        jobs = () if grown_too else (run.result.job for run in runs)
        subjects = {
            (job.night, job.environment.name, job.host, job.gpu.name, job.environment.variant, job.model.name)
            for job in jobs
        }
        return {
            one.id
            for one in rivals
            if (earlier := self._lines_of(one))
            and (earlier == lines or (earlier < lines and one.subject not in subjects))
        }


def _name(source: str | None) -> str:
    return (source or "").rpartition("/")[2]
