"""The cases that a model is known to have, and which of them a night has the time for."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date
from itertools import chain, zip_longest
from pathlib import Path

from gpubench_ops.home import home, state_folder, write_atomically
from gpubench_ops.records import Environment, Model, Record, content_id
from gpubench_ops.suites.ops.settings import BUILT_IN, GRAPHS, Graph, OpsSettings

_FOLDER = "operations"


class Operation(Record):
    runs: dict[Graph, float] = {}  # how often each of the model's graphs runs it
    bytes: int = 0  # of its tensors, which stands in for its time until that is known
    time_us: float | None = None
    night: date | None = None  # on which it was last timed


class KnownOperations(Record):
    operations: dict[str, Operation] = {}
    listed: date | None = None

    @staticmethod
    def _name(environment: Environment, model: Model, settings: OpsSettings) -> Path:
        graph = {"graphs", "ubatch", "context", "flash_attn", "type_k", "type_v"}
        own = settings.model_dump(include={"operations"} if model == BUILT_IN else graph)
        return Path(f"{content_id(environment.label, model.name, own)}.json")

    @classmethod
    def read(cls, environment: Environment, model: Model, settings: OpsSettings) -> "KnownOperations":
        with suppress(OSError, ValueError):  # the next night lists them again
            return cls.model_validate_json(
                (home() / _FOLDER / cls._name(environment, model, settings)).read_bytes()
            )
        return cls()

    def write(self, environment: Environment, model: Model, settings: OpsSettings) -> None:
        path = state_folder(_FOLDER) / self._name(environment, model, settings)
        write_atomically(path, self.model_dump_json(exclude_defaults=True))

    def relisted(self, operations: Mapping[str, Operation], night: date) -> "KnownOperations":
        """Returns it with just these cases, which keep what is known of their times."""
        kept = {
            name: one.replace(time_us=old.time_us, night=old.night)
            if (old := self.operations.get(name))
            else one
            for name, one in operations.items()
        }
        return KnownOperations(operations=kept, listed=night)

    def timed(self, times_us: Mapping[str, float | None], night: date) -> "KnownOperations":
        """A case that failed has had its turn too."""
        changed = {
            name: one.replace(time_us=times_us[name] or one.time_us, night=night)
            for name, one in self.operations.items()
            if name in times_us
        }
        return self.replace(operations=self.operations | changed)

    def chosen(self, count: int) -> list[str]:
        """Half are those that cost each graph most. The rest take turns, the longest unmeasured first."""
        operations = self.operations

        def heaviest(graph: Graph) -> list[str]:
            own = {name: one for name, one in operations.items() if graph in one.runs}
            is_timed = all(one.night for one in own.values())
            costs = {
                n: one.runs[graph] * ((one.time_us or 0) if is_timed else one.bytes) for n, one in own.items()
            }
            return sorted(costs, key=lambda name: -costs[name])

        ranked = list(dict.fromkeys(filter(None, chain(*zip_longest(*map(heaviest, GRAPHS))))))
        waiting = sorted(
            dict.fromkeys([*ranked, *operations]), key=lambda name: operations[name].night or date.min
        )
        return list(dict.fromkeys([*ranked[: count // 2], *waiting]))[:count]
