"""Finds names that are spelt in two ways, and so keep one history in two parts."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from gpubench_ops.warehouse.joining import SeriesName


def _letters(name: str) -> str:
    """The places between numbers count, so that 7.1.4 is not 7.14."""
    return " ".join(re.findall(r"[^\W\d_]+|\d+", name.casefold().removeprefix("llama-")))


def alias_hints(imported: Iterable[SeriesName], live: Collection[SeriesName]) -> Iterator[str]:
    """Names must be the current ones. A live name is the one to keep, and else the one that came last."""
    names = [*imported, *live]
    for kind in ("environment", "model"):
        spellings: dict[str, dict[str, None]] = defaultdict(dict)
        for name in (getattr(one, kind) for one in names):
            spellings[_letters(name)][name] = None
        measured = {getattr(one, kind) for one in live}
        for own in spellings.values():
            *others, kept = sorted(own, key=measured.__contains__)
            for other in (name for name in others if name not in measured):
                command = ["gpubench", "alias", *["--of", kind] * (kind != "environment"), other, kept]
                yield f"if the {kind}s {other!r} and {kept!r} are one, join their histories: {shlex.join(command)}"
