"""Reads a history on from where the last verdict left it. That saves time, and changes no verdict.

A reading looks only backwards, so its state at a point follows from what lies before that point. A bookmark holds
that state and a hash of all that, the code included, and is used only if the hash still matches.
"""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from gpubench_ops import analysis, records
from gpubench_ops.analysis.step_evidence import WANDER
from gpubench_ops.analysis.steps import detections
from gpubench_ops.analysis.verdict.history import History, HistoryReading, Shift

Bookmark = dict[str, Any]  # JSON


@cache
def _code_hash() -> bytes:
    folders = (Path(package.__path__[0]) for package in (analysis, records))
    sources = (path.read_bytes() for folder in folders for path in sorted(folder.rglob("*.py")))
    return hashlib.sha256(b"".join(sources)).digest()


def hash_of(inputs: bytes) -> str:
    return hashlib.sha256(_code_hash() + inputs).hexdigest()[:32]


def read_on(
    history: History, bookmark: Bookmark | None, inputs: Callable[[int], bytes]
) -> tuple[HistoryReading, Bookmark]:
    """Returns the reading of the whole history, and a bookmark before its last point, which may still change.

    `inputs` returns all that the history and its functions make so many first points from.
    """

    @cache
    def hash_at(points: int) -> str:
        return hash_of(inputs(points))

    reading, read, known, last = HistoryReading(history), 1, [], max(len(history.values) - 1, 1)
    if bookmark and bookmark["points"] <= last and bookmark["hash"] == hash_at(bookmark["points"]):
        read, known, state = bookmark["points"], bookmark["steps"], bookmark["state"]
        reading = HistoryReading(history, **state | {"shifts": [Shift(**shift) for shift in state["shifts"]]})
    found = detections(np.array(history.values), min(WANDER, history.min_change), known, read)
    steps = [*known, *map(list, found)]
    detected = {count - 1: first for first, count in steps}
    reading.read(range(read, last), detected)
    state = {name: value for name, value in vars(reading).items() if name != "history"}
    state["shifts"] = [dict(vars(shift)) for shift in reading.shifts]
    reading.read(range(last, len(history.values)), detected)
    known = [step for step in steps if step[1] <= last]
    return reading, {"points": last, "hash": hash_at(last), "steps": known, "state": state}
