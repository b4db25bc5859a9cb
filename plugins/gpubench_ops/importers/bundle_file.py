"""Reads a bundle."""

import re
from pathlib import Path

from pydantic import ValidationError

from gpubench_ops.errors import InputError
from gpubench_ops.host.files.text import open_text, read_text
from gpubench_ops.records.bundle import FORMAT, LIMIT_MIB, Bundle
from gpubench_ops.records.history import latest_possible_night

_SIGN = re.compile(rf'"format"\s*:\s*"{FORMAT}"')


def looks_like_a_bundle(head: str) -> bool:
    return bool(_SIGN.search(head))


def is_bundle(path: Path) -> bool:
    try:
        with open_text(path, limit_mib=LIMIT_MIB) as stream:
            return looks_like_a_bundle(stream.read())
    except InputError:
        return False


def read_bundle(path: Path) -> Bundle:
    if not looks_like_a_bundle(text := read_text(path, limit_mib=LIMIT_MIB)):
        raise InputError.at(path, None, "not a bundle; `run` and `compare --measure` write one with --bundle")
    try:
        bundle = Bundle.model_validate_json(text)
    except ValidationError as failure:
        errors = failure.errors()
        if any(error["loc"] == ("version",) and error["type"] == "literal_error" for error in errors):
            raise InputError.at(
                path, None, "another release of gpubench wrote it; upgrade this one"
            ) from None
        # The place may be a key of the stranger's.
        place = ascii(".".join(map(str, errors[0]["loc"]))[:80])[1:-1]
        cause = errors[0]["msg"].removeprefix("Value error, ")
        raise InputError.at(path, None, f"{place}: {cause}" if place else cause) from None
    if bundle.date > latest_possible_night():
        raise InputError.at(path, None, f"date: {bundle.date} is in the future")
    return bundle
