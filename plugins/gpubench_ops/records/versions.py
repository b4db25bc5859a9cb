"""How a version that somebody types names a stored one."""

import re


def names_version(typed: str, stored: str | None) -> bool:
    """`595` and `595.1` both name 595.1.04; `59` does not."""
    whole = rf"(?<![^\W_])(?<!\d\.){re.escape(' '.join(typed.split()))}(?![^\W_])"
    return bool(typed.strip() and stored and re.search(whole, stored, re.IGNORECASE))
