"""The cases that a command has reported, so that later nights plan them and miss one that goes."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gpubench_ops.home import home, state_folder, write_atomically
from gpubench_ops.records import Environment, content_id
from gpubench_ops.suites.command.frameworks import ITERATION_US

_FOLDER = "benchmarks"


def _name(environment: Environment, benchmark: str, metric: str) -> Path:
    own = [metric] * (metric != ITERATION_US.name)
    return Path(f"{content_id(environment.label, benchmark, *own)}.json")


def known_tests(environment: Environment, benchmark: str, metric: str) -> list[str]:
    path = home() / _FOLDER / _name(environment, benchmark, metric)
    with suppress(OSError, ValueError):  # the next night finds them again
        return list(map(str, json.loads(path.read_bytes())))
    return []


def remember(environment: Environment, benchmark: str, metric: str, tests: Iterable[str]) -> None:
    known = known_tests(environment, benchmark, metric)
    if (whole := list(dict.fromkeys([*known, *tests]))) != known:
        write_atomically(state_folder(_FOLDER) / _name(environment, benchmark, metric), json.dumps(whole))
