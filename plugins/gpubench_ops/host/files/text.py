"""Text in whatever encoding and line ending it was saved with."""

import codecs
import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from gpubench_ops.errors import InputError

TEXT_LIMIT_MIB = 64
_WINDOWS_FALLBACK = "gpubench-cp1252"
# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
}


class NotTextError(InputError):
    """The file is an archive, an image, a model or some other binary."""


def _decode_as_windows(error: UnicodeError) -> tuple[str, int]:
    # Byte by byte, so that one character cut short in a UTF-8 log does not garble the rest.
    if not isinstance(error, UnicodeDecodeError):
        raise error
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(_WINDOWS_FALLBACK, _decode_as_windows)


def _encoding(path: Path, head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise NotTextError.at(path, None, f"not a text file: it is {what}")
    if 0 not in head[:64]:
        return "utf-8-sig"
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > 0.4 * len(head) and min(even, odd) <= 0.01 * len(head):
        return "utf-16-be" if even > odd else "utf-16-le"
    raise NotTextError.at(path, None, "not a text file")


@contextmanager
def open_text(path: Path | str, *, limit_mib: float = TEXT_LIMIT_MIB) -> Iterator[TextIO]:
    """A stream whose lines all end in a bare newline."""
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
        encoding = _encoding(path, raw.read(512))
        raw.seek(0)
        errors = _WINDOWS_FALLBACK if encoding == "utf-8-sig" else "replace"
        with io.TextIOWrapper(raw, encoding=encoding, errors=errors, newline=None) as stream:
            yield stream


def read_text(path: Path | str, *, limit_mib: float = TEXT_LIMIT_MIB) -> str:
    """The whole file. Reads UTF-8, UTF-16, UTF-32 and Windows-1252."""
    with open_text(path, limit_mib=limit_mib) as stream:
        return stream.read().replace("\ufeff", "")
