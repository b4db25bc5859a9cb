"""Reads the header of one GGUF file.

The `gguf` package builds an array for every token, which takes many seconds on a large vocabulary.
"""

import os
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from gpubench_ops.errors import InputError
from gpubench_ops.records import Scalar

_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT_ARRAY = 4096  # more than any model has layers
_LONGEST_KEPT_STRING = 65536
_MOST_ENTRIES = 1 << 20
_MOST_STRINGS = 1 << 24


@dataclass(frozen=True)
class SkippedArray:
    length: int


Value = Scalar | tuple[Scalar, ...] | SkippedArray


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    ggml_type: int
    size_bytes: int  # up to the next tensor, so it is right for types that only a fork knows


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Value]
    tensors: tuple[Tensor, ...]


def read_header(path: Path) -> Header:
    try:
        if path.exists() and not path.is_file():
            raise InputError.at(path, None, "is not a file")
        with path.open("rb") as file:
            return _Reader(path, file).header()
    except OSError as error:
        raise InputError.at(path, None, f"cannot be read: {error.strerror}") from error


class _Reader:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self._size = os.fstat(file.fileno()).st_size

    def header(self) -> Header:
        self._check_format()
        tensor_count, key_count = self._count(_MOST_ENTRIES), self._count(_MOST_ENTRIES)
        metadata = {self._string(): self._value(self._integer("I")) for _ in range(key_count)}
        entries = sorted(self._tensor_entry() for _ in range(tensor_count))
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment <= 0:
            raise self._damaged(f"general.alignment is {alignment!r}")
        data_size = self._size - -(-self._file.tell() // alignment) * alignment
        if entries and entries[-1][0] >= data_size:
            raise cut_short(self._path)
        ends = [*(entry[0] for entry in entries[1:]), data_size]
        tensors = (
            Tensor(name, shape, ggml_type, end - offset)
            for (offset, name, shape, ggml_type), end in zip(entries, ends, strict=False)
        )
        return Header(metadata, tuple(tensors))

    def _check_format(self) -> None:
        start = self._file.read(23)
        if start == b"version https://git-lfs":
            raise InputError.at(self._path, None, "is a Git LFS pointer, not the model: run `git lfs pull`")
        if not start.startswith(b"GGUF"):
            raise InputError.at(self._path, None, "is not a GGUF file" if start else "is empty")
        self._file.seek(4)
        if (version := self._integer("I")) not in (2, 3):
            kind = "big-endian GGUF" if version > 0xFFFF else f"GGUF version {version}"
            raise InputError.at(self._path, None, f"is {kind}; little-endian versions 2 and 3 can be read")

    def _tensor_entry(self) -> tuple[int, str, tuple[int, ...], int]:
        name, dimensions = self._string(), self._integer("I")
        if dimensions > 8:
            raise self._damaged(f"a tensor has {dimensions} dimensions")
        shape = tuple(self._integer("Q") for _ in range(dimensions))
        ggml_type = self._integer("I")
        return self._integer("Q"), name, shape, ggml_type

    def _value(self, kind: int) -> Value:
        if kind != _ARRAY:
            return self._scalar(kind)
        item_kind = self._integer("I")
        length = self._count(_MOST_STRINGS if item_kind == _STRING else self._size)
        if length <= _LONGEST_KEPT_ARRAY:
            return tuple(self._scalar(item_kind) for _ in range(length))
        if item_kind == _STRING:
            for _ in range(length):
                self._skip(self._integer("Q"))
        else:
            self._skip(length * struct.calcsize(self._format(item_kind)))
        return SkippedArray(length)

    def _scalar(self, kind: int) -> Scalar:
        if kind == _STRING:
            return self._string()
        layout = self._format(kind)
        value: Scalar = struct.unpack(layout, self._read(struct.calcsize(layout)))[0]
        return value

    def _format(self, kind: int) -> str:
        if kind not in _FORMATS:
            raise self._damaged(f"unknown value type {kind}")
        return "<" + _FORMATS[kind]

    def _string(self) -> str:
        length = self._integer("Q")
        kept = self._read(min(length, _LONGEST_KEPT_STRING))
        self._skip(length - len(kept))
        return kept.decode(errors="replace")

    def _count(self, limit: int) -> int:
        if (count := self._integer("Q")) > limit:
            raise self._damaged(f"a count of {count} is past the limit of {limit}")
        return count

    def _integer(self, code: str) -> int:
        return int.from_bytes(self._read(8 if code == "Q" else 4), "little")

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise cut_short(self._path)
        return data

    def _skip(self, size: int) -> None:
        if size > self._size or self._file.seek(size, os.SEEK_CUR) > self._size:
            raise cut_short(self._path)

    def _damaged(self, cause: str) -> InputError:
        return InputError.at(self._path, None, f"is damaged before byte {self._file.tell()}: {cause}")


def cut_short(path: Path) -> InputError:
    return InputError.at(path, None, "is cut short: it ends before its contents do (an unfinished download?)")
