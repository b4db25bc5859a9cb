"""The fingerprint's field `libraries`: what a program loads besides llama.cpp, as `name=hash` for each."""

from collections.abc import Mapping

MISSING = "missing"
UNREADABLE = "unreadable"  # the loader gave up on this one, so the others are unknown
_DIGITS = 6
_NAMED = 4


def libraries_field(hashes: Mapping[str, str]) -> str:
    """Returns the field for libraries by name, each with a hash of its contents, MISSING or UNREADABLE."""
    return " ".join(
        f"{name}={value if value in (MISSING, UNREADABLE) else value[:_DIGITS]}"
        for name, value in sorted(hashes.items())
    )


def library_changes(old: str, new: str) -> str:
    """Says what differs, such as `libmkl_rt.so.2 replaced by libmkl_rt.so.3; libssl.so.3 changed`."""
    before, after = _parsed(old), _parsed(new)
    if UNREADABLE in (*before.values(), *after.values()):
        names = {name for side in (before, after) for name in side if side[name] == UNREADABLE}
        before, after = ({name: side.get(name, "") for name in names} for side in (before, after))
    differing = [name for name in sorted(before | after) if before.get(name) != after.get(name)]
    groups: dict[str, list[str]] = {}
    for name in sorted(differing, key=lambda name: after.get(name) not in (MISSING, UNREADABLE)):
        if how := _how(name, before, after):
            groups.setdefault(how, []).append(name)
    return "; ".join(f"{_listed(names)} {how}" for how, names in groups.items()) or "no library changed"


def _parsed(field: str) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in field.split())}


def _how(name: str, before: Mapping[str, str], after: Mapping[str, str]) -> str | None:
    """None for a library that is told of as another's replacement."""
    if after.get(name) in (MISSING, UNREADABLE):
        return after[name]
    if name not in after:
        successor = _other_version(name, after.keys() - before.keys())
        return f"replaced by {successor}" if successor else "no longer loaded"
    if name not in before:
        return None if _other_version(name, before.keys() - after.keys()) else "added"
    return "restored" if before[name] in (MISSING, UNREADABLE) else "changed"


def _other_version(name: str, among: set[str]) -> str | None:
    return min(
        (other for other in among if other.partition(".so")[0] == name.partition(".so")[0]), default=None
    )


def _listed(names: list[str]) -> str:
    if len(names) > _NAMED:
        names = [*names[: _NAMED - 1], f"{len(names) - _NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
