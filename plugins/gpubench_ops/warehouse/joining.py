"""Which series share one history: those that an alias renames, and imports that continue as live series.

Results are never rewritten. Only `Series.joins_id` is, so a join can be undone.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import delete, select, update
from sqlalchemy.orm import Session

from gpubench_ops.errors import InputError
from gpubench_ops.llama.settings import SUITE_PARAMS, is_default
from gpubench_ops.warehouse.tables.aliases import Alias
from gpubench_ops.warehouse.tables.results import FingerprintRow, MeasurementRow, ResultRow, Series

UNKNOWN = "unknown"  # the host or GPU of an import that names none
ALIAS_KINDS = ("environment", "variant", "model", "host", "gpu")

Aliases = Mapping[tuple[str, str], str]


class SeriesName(NamedTuple):
    host: str
    gpu: str
    environment: str
    variant: str
    suite: str
    suite_version: int
    model: str
    test: str
    metric: str
    unit: str  # series in different units never share a history
    params: str  # as JSON, with sorted keys

    @classmethod
    def of(cls, identity: Mapping[str, Any]) -> "SeriesName":
        fields = {name: identity[name] for name in cls._fields}
        fields["params"] = json.dumps(identity["params"], sort_keys=True)
        return cls(**fields)

    @property
    def label(self) -> str:
        params = [f"{name}={value}" for name, value in json.loads(self.params).items()]
        environment = f"{self.environment}+{self.variant}" if self.variant else self.environment
        place = [name for name in (self.host, self.gpu) if name != UNKNOWN]
        return " / ".join([*place, environment, self.model, " ".join([self.test, *params]), self.metric])

    def renamed(self, aliases: Aliases) -> "SeriesName":
        if not aliases:
            return self
        names: dict[str, Any] = {kind: _current(aliases, kind, getattr(self, kind)) for kind in ALIAS_KINDS}
        return self._replace(**names)

    def could_be(self, live: "SeriesName") -> bool:
        """Whether the live series agrees with all that this one states, and has no preset's setting besides."""
        stated, own = json.loads(self.params), json.loads(live.params)
        return (
            self.host in (UNKNOWN, live.host)
            and self.gpu in (UNKNOWN, live.gpu)
            and stated.items() <= own.items()
            and own.keys() - stated.keys() <= SUITE_PARAMS
        )

    def guesses(self, live: "SeriesName", threads: str | None) -> int:
        """Counts the settings that would have to be assumed of this series, if it were the live one."""
        stated, own = json.loads(self.params), json.loads(live.params)
        assumed = (name for name in own.keys() - stated.keys() if not is_default(name, own[name]))
        return sum(-1 if name == "n_threads" and str(own[name]) == threads else 1 for name in assumed)

    @property
    def always_stated(self) -> "SeriesName":
        return self._replace(host="", gpu="", params="")


class LiveSeries:
    """The series that a night has measured, under their current names."""

    def __init__(self, session: Session) -> None:
        self.aliases = read_aliases(session)
        self._by_names: dict[SeriesName, set[SeriesName]] = defaultdict(set)
        for row in session.execute(select(Series.__table__).where(Series.nightly)).mappings():
            name = SeriesName.of(dict(row)).renamed(self.aliases)
            self._by_names[name.always_stated].add(name)

    @property
    def names(self) -> list[SeriesName]:
        return list(self._by_names)

    def matching(self, imported: SeriesName, threads: Callable[[], str | None]) -> list[SeriesName]:
        """An import joins a live series only if there is exactly one: a wrong guess would raise alerts.

        `threads` gives those that its logs state, which are not part of its name.
        """
        name = imported.renamed(self.aliases)
        candidates = self._by_names.get(name.always_stated, set())
        found = [name] if name in candidates else sorted(filter(name.could_be, candidates))
        if len({(live.host, live.gpu) for live in found}) != 1 or len(found) == 1:
            return found
        stated = threads()
        fewest = min(name.guesses(live, stated) for live in found)
        return [live for live in found if name.guesses(live, stated) == fewest]


def _threads_of(session: Session, series_id: int) -> str | None:
    """Returns the threads that all of an imported series' logs state."""
    ids = select(ResultRow.fingerprint_id).join(MeasurementRow).filter_by(series_id=series_id)
    fields = session.scalars(select(FingerprintRow.fields).where(FingerprintRow.id.in_(ids)))
    threads = {one.get("threads") for one in fields}
    return threads.pop() if len(threads) == 1 else None


def read_aliases(session: Session) -> dict[tuple[str, str], str]:
    aliases = session.scalars(select(Alias).order_by(Alias.kind, Alias.old))
    return {(alias.kind, alias.old): alias.new for alias in aliases}


def current_names(session: Session, kind: str) -> dict[str, str]:
    """Returns what each old name of one kind is called now."""
    aliases = read_aliases(session)
    return {old: _current(aliases, kind, old) for of, old in aliases if of == kind}


def _current(aliases: Aliases, kind: str, name: str) -> str:
    while (kind, name) in aliases:
        name = aliases[kind, name]
    return name


def set_alias(session: Session, kind: str, old: str, new: str | None) -> int:
    """Removes the alias if `new` is None. Returns how many series moved to another history."""
    aliases = read_aliases(session)
    if aliases.pop((kind, old), None) is None and new is None:
        raise InputError(f"the {kind} {old!r} has no alias")
    if new is not None and _current(aliases, kind, new) == old:
        raise InputError(f"the {kind} {new!r} already stands for {old!r}")
    session.execute(delete(Alias).where(Alias.kind == kind, Alias.old == old))
    if new is not None:
        session.add(Alias(kind=kind, old=old, new=new))
    return update_joins(session)


def update_joins(session: Session, models: set[str] | None = None) -> int:
    """Sets `joins_id`, and has the histories that changed analysed again. Returns how many moved.

    With `models`, only their series are new, so those of unrelated models are not read.
    """
    live, query = LiveSeries(session), select(Series.__table__)
    if models is not None:
        renamed = {
            name for (kind, old), new in live.aliases.items() if kind == "model" for name in (old, new)
        }
        query = query.where(Series.model.in_(models | renamed))
    histories: dict[SeriesName, list[tuple[tuple[bool, bool, int], Any]]] = defaultdict(list)
    for row in session.execute(query):
        own = SeriesName.of(row._asdict())
        name = own.renamed(live.aliases)
        if (
            row.imported
            and not row.nightly
            and len(matches := live.matching(own, partial(_threads_of, session, row.id))) == 1
        ):
            name = matches[0]
        histories[name].append(((own != name, not row.nightly, row.id), row))
    moves = []
    changed: set[int] = set()
    for members in histories.values():
        head = min(rank for rank, _ in members)[-1]  # the current name, else a live series, else the oldest
        for _, row in members:
            if (joins_id := None if row.id == head else head) != row.joins_id:
                moves.append({"id": row.id, "joins_id": joins_id})
                changed |= {row.id, head, row.joins_id or head}
    if moves:
        session.execute(update(Series), moves)
    for series_id in changed:
        newest = select(MeasurementRow.result_id).where(MeasurementRow.series_id == series_id)
        newest = newest.order_by(MeasurementRow.night.desc()).limit(1)
        reset = update(ResultRow).where(ResultRow.id == newest.scalar_subquery()).values(analysed=False)
        session.connection().execute(reset)
    return len(moves)
