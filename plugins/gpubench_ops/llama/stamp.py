"""Finds the build stamp in a compiled file: the commit, the build number, and the linker's checksums of both."""

import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from gpubench_ops.records.commits import SHORTEST_COMMIT

ELF = b"\x7fELF\x02\x01"  # 64 bits, little-endian
_CHECKSUMS = (b".note.gnu.build-id", b".gnu_debuglink")
_BUILD_NUMBER = b"LLAMA_BUILD_NUMBER"
_SYMBOL_TABLES = (2, 11)  # SHT_SYMTAB and SHT_DYNSYM
_PROGBITS = 1
_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")


class _ElfSection(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


def without_stamp(data: bytes, commit: str | None) -> bytes | bytearray:
    """Returns a file with zeros where its stamp is. A stamp that is not found stays, and makes two files differ."""
    if not data.startswith(ELF):
        return data
    try:
        spans = list(_in_sections(data))
    except (struct.error, IndexError):
        return data
    if commit and re.fullmatch(f"[0-9a-f]{{{SHORTEST_COMMIT},}}", commit):
        spelt = re.escape(commit[:SHORTEST_COMMIT].encode()) + rb"[0-9a-f]{0,33}(?=\0|-dirty\0)"
        spans += [found.span() for found in re.finditer(spelt, data)]
    blanked = bytearray(data)
    for start, end in spans:
        blanked[start:end] = bytes(len(data[start:end]))
    return blanked


def _in_sections(data: bytes) -> Iterator[tuple[int, int]]:
    table, count, names = struct.unpack_from("<Q12xHH", data, 0x28)
    sections = [_ElfSection(*_SECTION.unpack_from(data, table + n * _SECTION.size)[:7]) for n in range(count)]
    for section in sections:
        start, end = section.offset, section.offset + section.size
        if any(data.startswith(name + b"\0", sections[names].offset + section.name) for name in _CHECKSUMS):
            yield start, end
        elif section.type in _SYMBOL_TABLES:
            strings = sections[section.link].offset
            for name, _, _, home, address, size in _SYMBOL.iter_unpack(data[start:end]):
                is_number = size == 4 and data.startswith(_BUILD_NUMBER + b"\0", strings + name)
                if is_number and sections[home].type == _PROGBITS:
                    at = sections[home].offset + address - sections[home].address
                    yield at, at + size
