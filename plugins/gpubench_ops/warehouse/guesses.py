"""Which imported names are guesses. Such runs are stored only on request, and are never ranked.

A model or environment called `unknown` is a guess. So is an environment that is only named for its backend, such as
`vulkan`, once that could mean more than one.
"""

import re
from collections import defaultdict
from pathlib import PurePath
from typing import NamedTuple

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from gpubench_ops.records import Purpose
from gpubench_ops.warehouse.joining import UNKNOWN, read_aliases
from gpubench_ops.warehouse.tables.results import LogRow, MeasurementRow, ResultRow, Series

# An imported result's facts: whether its environment is named for its backend, and whether that was a guess then.
BY_BACKEND = "named_by_backend"
GUESSED = "guessed"
SERVER_BACKEND = "openai-api"  # all that a client knows of the server that it measured

# Each backend, and the words in the names of its environments.
_WORDS = {"vulkan": "vulkan|radv|amdvlk", "rocm": "rocm|hip|therock"} | {
    name: name
    for name in ("cuda", "cpu", "metal", "mtl", "sycl", "musa", "cann", "opencl", "kompute", "webgpu")
}
_IN_A_HISTORY = exists().where(MeasurementRow.series_id == Series.id, MeasurementRow.excluded.is_(None))
_DATE = re.compile(r"20\d\d[-_./]?\d\d[-_./]?\d\d(?:[T_ -]?\d\d[-:.]?\d\d(?:[-:.]?\d\d)?Z?)?")
_DRIVER = re.compile(r"radv|amdvlk|therock|(?:rocm|cuda|mesa)[-_]?\d+(?:[._]\d+)*")


class Subject(NamedTuple):
    """What a run measured."""

    host: str
    gpu: str
    environment: str
    variant: str
    model: str


class KnownEnvironments:
    """The environments that are known, and the places that runs named for their backend came from."""

    def __init__(self, session: Session) -> None:
        self._aliases = read_aliases(session)
        self._places: dict[Subject, dict[object, str]] = defaultdict(dict)
        self._stored_guesses: set[Subject] = set()
        self._models: dict[tuple[str, str], set[str]] = defaultdict(set)  # by host and environment
        self._backends: dict[str, str] = {}
        series = select(Series.host, Series.environment, Series.model, Series.imported).where(_IN_A_HISTORY)
        backends = set()
        for host, environment, model, imported in session.execute(series.distinct()):
            self.add_environment(host, environment, model)
            backends |= {environment} & {*_WORDS, SERVER_BACKEND} if imported else set()
        if backends:
            self._add_stored_sources(session, backends)

    def _add_stored_sources(self, session: Session, backends: set[str]) -> None:
        row, facts = ResultRow, ResultRow.document["facts"]
        query = select(facts, row.host, row.gpu, row.environment, row.variant, row.model).join(LogRow)
        query = query.where(row.purpose == Purpose.IMPORTED.value, row.environment.in_(backends))
        for stated, *names in session.execute(query):
            subject, source = Subject(*names), (stated or {}).get("imported_from")
            if source and stated.get(BY_BACKEND):
                self.add_source(subject, source)
                self._stored_guesses |= {subject} if stated.get(GUESSED) else set()

    def add_environment(self, host: str, name: str, model: str = UNKNOWN, backend: str | None = None) -> None:
        self._models[host, name].add(model)
        self._backends |= {name: backend} if backend else {}

    def add_source(self, subject: Subject, source: str) -> None:
        """Notes a file whose run is named for its backend. Folders that differ only in a date are one place."""
        path = PurePath(source)
        place = _DATE.sub("", str(path.parent)).rstrip("/"), *_DRIVER.findall(path.name.lower())
        self._places[subject].setdefault(place, source)

    def doubt(self, subject: Subject) -> str | None:
        """Returns why a backend's name could mean more than one environment."""
        backend = subject.environment
        if ("environment", backend) in self._aliases:  # a person has said which it is
            return None
        if rivals := sorted({name for host, name in self._models if self._could_be(subject, host, name)}):
            return f"could be {' or '.join(rivals[:3])}"
        sources = list(self._places.get(subject, {}).values())
        return f"would merge {sources[0]} with {sources[1]}" if len(sources) > 1 else None

    def _could_be(self, subject: Subject, host: str, name: str) -> bool:
        backend = subject.environment
        if name in (backend, UNKNOWN) or (host != subject.host and UNKNOWN not in (host, subject.host)):
            return False
        if backend not in _WORDS:
            return subject.model in self._models[host, name]
        described = self._backends.get(name, name.lower())
        return bool(re.search(rf"(?<![a-z])(?:{_WORDS[backend]})(?![a-z])", described))

    def is_guess(self, subject: Subject) -> bool:
        """Judges what is stored."""
        names = {("model", subject.model), ("environment", subject.environment)} - self._aliases.keys()
        if any(name == UNKNOWN for _, name in names):
            return True
        by_backend = subject in self._places and ("environment", subject.environment) in names
        return by_backend and (subject in self._stored_guesses or self.doubt(subject) is not None)


def guessed_series(session: Session) -> set[int]:
    """Returns the ids of the imported series whose model or environment is a guess, whichever release stored them."""
    s, names = Series, KnownEnvironments(session)
    query = select(s.id, s.host, s.gpu, s.environment, s.variant, s.model).where(
        s.imported, ~s.nightly, _IN_A_HISTORY
    )
    subjects: dict[Subject, list[int]] = defaultdict(list)
    for id_, *subject in session.execute(query):
        subjects[Subject(*subject)].append(id_)
    return {id_ for subject, ids in subjects.items() if names.is_guess(subject) for id_ in ids}
