"""How a value that may be a secret is written, and how two texts that hold such values compare."""

import re

HIDDEN = "***"
# The first digits name the key, and the others are the value's hash under that key.
_HIDDEN_VALUE = re.compile(r"(.*?)\*\*\*(?:([0-9a-f]{6})-[0-9a-f]{8})?", re.DOTALL)
_BETWEEN_SETTINGS = re.compile(r";? (?=[A-Za-z_][\w-]*=)")


def is_hidden(text: str) -> bool:
    return bool(_HIDDEN_VALUE.fullmatch(text))


def may_be_equal(one: str, other: str) -> bool:
    """Tells whether two values of a fingerprint's field are not known to differ.

    A hash says nothing against a hash under another key, or against the value itself. So neither a new key nor a
    variable that is now shown is a change.
    """
    if one == other or HIDDEN not in one + other:
        return one == other
    ours, theirs = _BETWEEN_SETTINGS.split(one), _BETWEEN_SETTINGS.split(other)
    return len(ours) == len(theirs) and all(map(_may_be_one_setting, ours, theirs))


def _may_be_one_setting(one: str, other: str) -> bool:
    ours, theirs = _HIDDEN_VALUE.fullmatch(one), _HIDDEN_VALUE.fullmatch(other)
    if ours and theirs:
        return ours[1] == theirs[1] and (one == other or ours[2] != theirs[2])
    if hidden := ours or theirs:
        return hidden[1].endswith("=") and (other if ours else one).startswith(hidden[1])
    return one == other
