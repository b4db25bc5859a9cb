"""Logs as terminals and editors leave them."""

import re

_ANSI = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_DRAFT = re.compile(r": (?:loading draft model|creating MTP draft context) ")


def plain(text: str) -> str:
    """The text without colours, byte order marks or Windows line ends. Line numbers stay the same."""
    text = _ANSI.sub("", text).replace("\ufeff", "").replace("\xa0", " ")
    return re.sub(r"\r+\n", "\n", text) if "\n" in text else text.replace("\r", "\n")


def plain_lines(text: str) -> list[str]:
    return plain(text).split("\n")


def by_model(text: str) -> list[str]:
    """Splits a log into the main model's part, which is first, and a draft's, which has the same lines again."""
    return _DRAFT.split(plain(text))


def decimal(text: str) -> float:
    """Reads a number in llama.cpp's log. It follows the user's locale and never groups digits, so a comma is a
    point.
    """
    return float(text.replace(",", "."))
