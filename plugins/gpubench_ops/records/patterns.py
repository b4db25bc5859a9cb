"""Chooses names by shell-style patterns."""

from collections.abc import Sequence
from fnmatch import fnmatchcase


def matches(patterns: Sequence[str], *names: str) -> bool:
    """Tells whether the patterns choose any of these names, in any letter case. `!pattern` leaves names out."""

    def hit(pattern: str) -> bool:
        return any(name == pattern or fnmatchcase(name.lower(), pattern.lower()) for name in names)

    wanted = [pattern for pattern in patterns if not pattern.startswith("!")]
    unwanted = [pattern[1:] for pattern in patterns if pattern.startswith("!")]
    return (any(map(hit, wanted)) if wanted else bool(unwanted)) and not any(map(hit, unwanted))
