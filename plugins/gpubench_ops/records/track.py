"""One series' values under the names that other people know it by."""

from collections.abc import Sequence
from typing import NamedTuple

from gpubench_ops.records.change import Observation
from gpubench_ops.records.measurement import Direction


class Track(NamedTuple):
    place: str
    environment: str
    model: str
    test: str  # with its parameters
    metric: str
    unit: str
    fields: dict[str, str]  # what is known of its latest fingerprint
    values: Sequence[Observation]  # oldest first
    better: Direction | None = None
    suite: str = ""

    @property
    def is_ours(self) -> bool:
        """Other people's files name no suite."""
        return bool(self.suite)
