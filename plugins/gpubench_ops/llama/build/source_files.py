"""Reads a source tree's files from a folder or an archive, and writes them into a build's folder."""

import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from gpubench_ops.errors import BuildFailed

SOURCE_LIMIT_MIB = 2048
SOURCE_LIMIT_FILES = 100_000
# zipfile raises a RuntimeError for a password, and for a compression that it lacks.
_UNREADABLE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)
_MODELS = (".gguf", ".safetensors")
# Tools leave these files in the folders that they fill: CMake, Python and Cargo.
_SIGNS_OF_A_BUILD = ("CMakeCache.txt", "pyvenv.cfg", "CACHEDIR.TAG")
# What a tree holds: llama.cpp, a project at the top, or a project that may be packed in one folder.
Contents = Literal["llama.cpp", "project", "packed project"]


@dataclass(frozen=True)
class SourceFile:
    name: PurePosixPath
    content: bytes
    executable: bool = False


def _wanted(name: PurePosixPath, *, llama: bool) -> bool:
    # macOS packs a `._name` beside each file, which CMake's globs would compile.
    is_litter = ".git" in name.parts or name.name.startswith("._") or name.suffix == ".pyc"
    return not (is_litter or (llama and name.suffix in _MODELS))


def check_size(where: Path | str, sizes: Iterable[int]) -> None:
    total = 0
    for count, size in enumerate(sizes, 1):
        total += size
        if total > SOURCE_LIMIT_MIB * 2**20 or count > SOURCE_LIMIT_FILES:
            limits = f"{SOURCE_LIMIT_MIB} MiB and {SOURCE_LIMIT_FILES} files"
            raise BuildFailed(f"{where}: a source may hold {limits} at most")


def _root(where: Path, names: Iterable[PurePosixPath], contents: Contents) -> PurePosixPath:
    """Returns the source's own top folder. An archive may keep llama.cpp anywhere, as under vendor/."""
    listed = set(names)
    if outside := next((name for name in listed if name.is_absolute() or ".." in name.parts), None):
        raise BuildFailed(f"{where}: {outside} lies outside the archive")
    if contents != "llama.cpp":
        firsts = {name.parts[0] if name.parts[1:] else "." for name in listed}
        return PurePosixPath(firsts.pop() if len(firsts) == 1 and contents == "packed project" else ".")
    tops = sorted(
        (name.parent for name in listed if name.name == "CMakeLists.txt"), key=lambda top: len(top.parts)
    )
    if not tops:
        raise BuildFailed(f"{where} holds no CMakeLists.txt, so it is not llama.cpp's source")
    return next((top for top in tops if {top / "include/llama.h", top / "llama.h"} & listed), tops[0])


def _walk(folder: Path, *, llama: bool) -> Iterator[Path]:
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [
            name
            for name in subfolders
            if not (name.startswith(".") if llama else name == ".git")
            and not any(Path(parent, name, sign).exists() for sign in _SIGNS_OF_A_BUILD)
        ]
        yield from (Path(parent, name) for name in names)


def files_in_folder(
    folder: Path, names: Iterable[str] | None = None, *, llama: bool = True
) -> Iterator[SourceFile]:
    """Yields the named files, or else all files outside builds and llama.cpp's hidden folders."""
    if not ((folder / "CMakeLists.txt").is_file() if llama else folder.is_dir()):
        problem = (
            "holds no CMakeLists.txt, so it is not llama.cpp's source" if folder.is_dir() else "is no folder"
        )
        raise BuildFailed(f"{folder} {problem}")
    listed = _walk(folder, llama=llama) if names is None else {folder / name for name in names}
    paths = [
        path
        for path in listed
        if path.is_file() and _wanted(PurePosixPath(path.relative_to(folder)), llama=llama)
    ]
    check_size(folder, (path.stat().st_size for path in paths))
    for path in paths:
        yield SourceFile(PurePosixPath(path.relative_to(folder)), path.read_bytes(), os.access(path, os.X_OK))


def files_in_archive(path: Path, contents: Contents = "llama.cpp") -> Iterator[SourceFile]:
    try:
        yield from (_files_in_tar if tarfile.is_tarfile(path) else _files_in_zip)(path, contents)
    except _UNREADABLE as error:
        raise BuildFailed(f"{path} cannot be read as a tar or zip archive: {error}") from error


def _files_in_tar(path: Path, contents: Contents) -> Iterator[SourceFile]:
    with tarfile.open(path) as archive:
        check_size(path, (member.size for member in archive))
        _check_ending(archive)
        members = {PurePosixPath(member.name): member for member in archive if not member.isdir()}
        root = _root(path, members, contents)
        for name, member in members.items():
            if name.is_relative_to(root) and _wanted(name, llama=contents == "llama.cpp"):
                try:
                    file = archive.extractfile(member)
                except (KeyError, RecursionError):  # a link that leads to nothing in the archive
                    continue
                if file:
                    yield SourceFile(name.relative_to(root), file.read(), bool(member.mode & 0o100))


def _check_ending(archive: tarfile.TarFile) -> None:
    """Raises if an archive is cut short or damaged, which tarfile would take for its end."""
    assert archive.fileobj
    rest = archive.fileobj.read(2**24)
    if rest.strip(b"\0") or archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is damaged or cut short")


def _files_in_zip(path: Path, contents: Contents) -> Iterator[SourceFile]:
    with zipfile.ZipFile(path) as archive:
        members = {
            PurePosixPath(member.filename.replace("\\", "/")): member  # as Windows PowerShell writes names
            for member in archive.infolist()
            if not member.filename.endswith(("/", "\\"))
        }
        check_size(path, (member.file_size for member in members.values()))
        root = _root(path, members, contents)
        for name, member in members.items():
            if name.is_relative_to(root) and _wanted(name, llama=contents == "llama.cpp"):
                yield SourceFile(
                    name.relative_to(root), archive.read(member), bool(member.external_attr >> 16 & 0o100)
                )


def sync(files: Iterable[SourceFile], folder: Path) -> None:
    """Makes the folder hold exactly these files. An unchanged one keeps its time, so it is not compiled again."""
    left_over = {path for path in folder.rglob("*") if path.is_file()}
    changed = []
    for file in files:
        path = folder / file.name
        if path not in left_over or path.read_bytes() != file.content:
            changed.append((path, file))
        elif file.executable:
            path.chmod(0o755)
        left_over.discard(path)
    for path in left_over:
        path.unlink()
    for path in sorted(folder.rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    for path, file in changed:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.content)
        path.chmod(0o755 if file.executable else 0o644)
