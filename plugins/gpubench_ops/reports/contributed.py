"""Other people's results by GPU: a table for each comparison, and one for the plain runs."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

from gpubench_ops.records.bundle import BundledSeries, Contribution, Setup, Value
from gpubench_ops.records.change import Change
from gpubench_ops.records.commits import SHORTEST_COMMIT, is_commit
from gpubench_ops.reports.comparison import change_size
from gpubench_ops.reports.markdown import counted, number, table, text
from gpubench_ops.reports.matrix import natural
from gpubench_ops.runner.registry import all_metrics

_GATES = {"fail": "failed", "undecided": "could not tell", "pass": "passed"}


class ContributedLine(NamedTuple):
    name: str
    night: date
    setup: Setup  # the new side's
    row: BundledSeries

    @property
    def is_telling(self) -> bool:
        """Whether it is a speed, or else something that was not as expected."""
        row, metric = self.row, all_metrics().get(self.row.metric)
        if row.new.failure or (row.old and row.old.failure) or row.outcome in ("worse", "better"):
            return True
        return row.new.value is not None and (not metric or metric.quantity == "speed")

    @property
    def software(self) -> str:
        return ", ".join(filter(None, [self.setup.backend, self.setup.driver]))


@dataclass
class ByGpu:
    title: str
    is_comparison: bool
    lines: list[ContributedLine] = field(default_factory=list)
    bundles: dict[str, tuple[str, str | None]] = field(default_factory=dict)  # by id: its name and its gate

    @property
    def shown(self) -> list[ContributedLine]:
        def order(line: ContributedLine) -> tuple[object, ...]:
            return (
                natural(line.setup.hardware),
                line.name,
                line.night,
                natural(line.row.model),
                natural(line.row.test),
            )

        return sorted((line for line in self.lines if line.is_telling), key=order)

    @property
    def notes(self) -> list[str]:
        notes = [f"Contributed: {counted(len(self.bundles), 'bundle')}, as their senders measured them."]
        gates = {
            said: ", ".join(sorted({name for name, own in self.bundles.values() if own == gate}))
            for gate, said in _GATES.items()
        }
        if self.is_comparison:
            notes.append(f"The gate {'; '.join(f'{said} for {who}' for said, who in gates.items() if who)}.")
        if left := len(self.lines) - len(self.shown):
            notes.append(
                f"Not shown: {counted(left, 'row')} of memory or output with no finding, or with no value."
            )
        files = Counter(
            model for model, _ in {(x.row.model, x.row.model_hash) for x in self.lines if x.row.model_hash}
        )
        return notes + [
            f"{model} is {count} different files." for model, count in sorted(files.items()) if count > 1
        ]


def _subject(old: Setup, new: Setup) -> tuple[Hashable, str]:
    """Returns what makes two comparisons the same one, and its title."""

    def named(setup: Setup) -> str:
        return " ".join(filter(None, [setup.environment, setup.image and f"({setup.image})"]))

    if (old.environment, old.image) != (new.environment, new.image):
        title = f"{named(new)} against {named(old)}"
        return title, title
    builds = tuple(one.build[:SHORTEST_COMMIT] if is_commit(one.build) else one.build for one in (old, new))
    return builds, f"{new.build or 'an unknown build'} against {old.build or 'an unknown build'}"


def by_gpu(contributions: Iterable[Contribution]) -> list[ByGpu]:
    """Returns the tables, the one that began last first."""
    tables: dict[Hashable, ByGpu] = {}
    for name, bundle in contributions:
        own_id = bundle.id
        for row in bundle.rows:
            setup = bundle.setups[row.new.setup]
            key, title = _subject(bundle.setups[row.old.setup], setup) if row.old else (None, "Runs")
            own = tables.setdefault(key, ByGpu(title, bool(row.old)))
            own.lines.append(ContributedLine(name, bundle.date, setup, row))
            own.bundles[own_id] = name, bundle.gate
    return list(tables.values())[::-1]


def value_in_words(side: Value) -> str:
    if side.value is None:
        return side.failure.replace("_", " ") if side.failure else "-"
    doubts = [*side.marks, *([f"also {side.failure.replace('_', ' ')}"] if side.failure else [])]
    return number(side.value) + (f" ({', '.join(doubts)})" if doubts else "")


def _cells(line: ContributedLine) -> Sequence[object]:
    row = line.row
    names = line.setup.hardware, line.software, line.name, row.model, row.test, row.metric
    if not (row.old and row.outcome):
        return *names, value_in_words(row.new), row.unit, line.setup.build, line.night
    change = Change(
        outcome=row.outcome, change_pct=row.change_pct, low_pct=row.low_pct, high_pct=row.high_pct
    )
    return (
        *names,
        value_in_words(row.old),
        value_in_words(row.new),
        change_size(change),
        row.outcome,
        row.pairs,
    )


def by_gpu_markdown(found: ByGpu) -> str:
    header = ["GPU", "backend, driver", "from", "model", "test", "metric"]
    header += (
        ["old", "new", "change", "outcome", "pairs"]
        if found.is_comparison
        else ["value", "unit", "build", "date"]
    )
    return "\n\n".join(
        [f"### {text(found.title)}", table(header, map(_cells, found.shown)), text(" ".join(found.notes))]
    )
