"""Reads a user's text file, in whatever encoding and line ending it was saved with."""

import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from gpubench_ops.errors import InputError

TEXT_LIMIT_MIB = 64
# A longer file is streamed, in the encoding of its start.
_EXAMINED_BYTES = TEXT_LIMIT_MIB * 2**20
# Given every code page to choose from, chardet guesses wrong on short files.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


class NotTextError(InputError):
    """The file is an archive, an image, a model or some other binary."""


@contextmanager
def open_text(path: Path | str, *, limit_mib: float = TEXT_LIMIT_MIB) -> Iterator[TextIO]:
    """Opens a file as a text stream whose lines all end in a bare newline."""
    import chardet  # measuring without a config file reads no text, and should not need it

    path = Path(path)
    try:
        facts = path.stat()
        if not stat.S_ISREG(facts.st_mode):
            what = "a folder" if stat.S_ISDIR(facts.st_mode) else "a pipe or a device"
            raise InputError.at(path, None, f"this is {what}, and a file is needed")
        if facts.st_size > limit_mib * 2**20:
            cause = f"{facts.st_size / 2**20:,.1f} MiB is over the limit of {limit_mib:,g} MiB; split it"
            raise InputError.at(path, None, cause)
        raw = path.open("rb")
    except OSError as error:
        raise InputError.at(path, None, f"cannot read it: {error.strerror}") from None
    with raw:
        found = chardet.detect(
            raw.read(_EXAMINED_BYTES), max_bytes=_EXAMINED_BYTES, include_encodings=_ENCODINGS
        )
        raw.seek(0)
        # chardet names no encoding for a log full of colour codes, so only a NUL shows a file to be binary.
        with io.TextIOWrapper(raw, encoding=found["encoding"] or "utf-8", errors="replace") as stream:
            if "\0" in stream.read(64):
                raise NotTextError.at(
                    path, None, "not a text file; unpack an archive, or save a sheet as CSV"
                )
            stream.seek(0)
            yield stream


def read_text(path: Path | str, *, limit_mib: float = TEXT_LIMIT_MIB) -> str:
    """Returns the whole text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    with open_text(path, limit_mib=limit_mib) as stream:
        return stream.read().replace("\ufeff", "")
