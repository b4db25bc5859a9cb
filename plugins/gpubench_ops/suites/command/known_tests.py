"""The benchmarks that a command's framework has reported, so that later nights plan them and miss one that goes."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from gpubench_ops.home import home, state_folder, write_atomically
from gpubench_ops.records import Environment, content_id

_FOLDER = "benchmarks"


def _name(environment: Environment, benchmark: str) -> Path:
    return Path(f"{content_id(environment.label, benchmark)}.json")


def known_tests(environment: Environment, benchmark: str) -> list[str]:
    with suppress(OSError, ValueError):  # the next night finds them again
        return list(map(str, json.loads((home() / _FOLDER / _name(environment, benchmark)).read_bytes())))
    return []


def remember(environment: Environment, benchmark: str, tests: Iterable[str]) -> None:
    known = known_tests(environment, benchmark)
    if (whole := list(dict.fromkeys([*known, *tests]))) != known:
        write_atomically(state_folder(_FOLDER) / _name(environment, benchmark), json.dumps(whole))
