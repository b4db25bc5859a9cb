"""How every filter of models reads what was typed."""

from collections.abc import Iterable


def with_words(names: Iterable[str], typed: str) -> list[str]:
    """Returns the names that hold each word, in any order and case. A `*` parts words as a space does."""
    words = typed.casefold().replace("*", " ").split()
    return [name for name in names if all(word in name.casefold() for word in words)]
