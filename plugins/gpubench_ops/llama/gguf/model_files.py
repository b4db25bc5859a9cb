"""Finding models on disk, naming them, and telling when their contents change."""

import contextlib
import fcntl
import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from gpubench_ops.errors import InputError
from gpubench_ops.llama.gguf.header import read_header
from gpubench_ops.records import Model, content_id

_FILE_NAME = re.compile(
    r"(?P<name>.*?)(?:-(?P<index>\d{5})-of-(?P<count>\d{5}))?(?P<suffix>\.gguf)?", re.IGNORECASE | re.DOTALL
)
_HASHED = re.compile(r"^(\d+) (-?\d+) ([0-9a-f]{64})$", re.MULTILINE)


@dataclass(frozen=True)
class FoundModels:
    models: list[Model]
    problems: list[str]
    unreadable: list[Path]  # the first files of what may be models


def _parts(file_name: str) -> re.Match[str]:
    match = _FILE_NAME.fullmatch(file_name)
    assert match, "every part of the pattern is optional"
    return match


def model_name(path_or_filename: Path | str) -> str:
    """The file's name without folders (Windows ones too), shard numbers or `.gguf`."""
    return _parts(re.split(r"[/\\]", str(path_or_filename))[-1])["name"]


def names_of(model: Model) -> tuple[str, ...]:
    """Returns the names that patterns are matched against: its own, and its file's if that has been renamed."""
    if model.path and model_name(model.path) != model_name(model.name):
        return model.name, model_name(model.path)
    return (model.name,)


def _shard_paths(path: Path) -> list[Path]:
    parts = _parts(path.name)
    if not parts["count"] or not int(parts["count"]):
        return [path]
    before, after = path.name[: parts.start("index")], path.name[parts.end("index") :]
    return [path.with_name(f"{before}{index:05}{after}") for index in range(1, int(parts["count"]) + 1)]


def shards(path: Path | str) -> list[Path]:
    """All of a model's files in order, given any one. Raises InputError if one is missing."""
    files = _shard_paths(Path(path))
    missing = [file.name for file in files if not file.exists()]
    if missing and len(files) == 1:
        raise InputError.at(path, None, "no such file")
    if missing:
        listed = ", ".join(missing[:5]) + (", ..." if len(missing) > 5 else "")
        raise InputError.at(path, None, f"{len(missing)} of {len(files)} shards are missing: {listed}")
    return files


def find_models(folders: Iterable[Path | str]) -> FoundModels:
    """Every model under the folders, by name. A file may stand in a folder's place."""
    problems: list[str] = []
    first_files: dict[str, Path] = {}
    for folder in folders:
        for file in _gguf_files(Path(folder).expanduser().absolute(), problems):
            first = _shard_paths(file)[0]
            first_files.setdefault(os.path.realpath(first), first)
    by_name: dict[str, list[Path]] = defaultdict(list)
    unreadable = []
    for file in first_files.values():
        try:
            if _is_language_model(file):
                by_name[model_name(file)].append(file)
        except InputError as error:
            problems.append(str(error))
            unreadable.append(file)
    models = [model for name, files in by_name.items() for model in named_apart(name, files)]
    return FoundModels(
        sorted(models, key=lambda model: model.name), list(dict.fromkeys(problems)), unreadable
    )


def _gguf_files(top: Path, problems: list[str]) -> Iterator[Path]:
    if os.path.isfile(top):  # noqa: PTH113 (Path.is_file raises where there is no permission)
        yield top
        return

    def report(error: OSError) -> None:
        problems.append(f"{error.filename}: cannot look for models: {error.strerror}")

    visited: set[str] = set()
    for folder, subfolders, names in os.walk(top, onerror=report, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders.sort()
        for name in sorted(names):
            if name.lower().endswith(".gguf") and not name.startswith("._"):  # macOS's side files
                yield Path(folder, name)


def _is_language_model(path: Path) -> bool:
    """Tells a model from the projectors, adapters, importance matrices and vocabularies that are GGUF files too."""
    headers = [read_header(file) for file in shards(path)]
    metadata = headers[0].metadata
    return (
        any(header.tensors for header in headers)
        and metadata.get("general.type", "model") == "model"
        and metadata.get("general.architecture") not in ("clip", "controlvector")
    )


def named_apart(name: str, files: Sequence[Path], taken: Collection[str] = ()) -> list[Model]:
    """Names models that share a file name by as many of their folders as it takes to give each a free name."""
    if len(files) == 1 and name not in taken:
        return [Model(name=name, path=files[0])]
    for depth in range(1, max(len(file.parts) for file in files)):
        names = ["/".join([*file.parent.parts[1:][-depth:], name]) for file in files]
        if len(set(names).difference(taken)) == len(files):
            return [Model(name=longer, path=file) for longer, file in zip(names, files, strict=True)]
    return [Model(name=str(file), path=file) for file in files]


class Stamp(NamedTuple):
    """One state of one file. Its contents count as unchanged for as long as this is."""

    real_path: Path
    size: int
    mtime_ns: int

    @classmethod
    def of(cls, file: Path) -> "Stamp":
        stat = file.stat()
        return cls(file.resolve(), stat.st_size, stat.st_mtime_ns)


def content_hash(path: Path | str, cache_dir: Path) -> str:
    """The file's SHA-256, or for shards the SHA-256 of theirs. Each is read once per size and mtime."""
    try:
        return _joined([_file_hash(file, cache_dir) for file in shards(path)])
    except OSError as error:
        raise InputError.at(
            error.filename or path, None, f"cannot hash the model: {error.strerror}"
        ) from error


def cached_hash(stamps: Sequence[Stamp], cache_dir: Path) -> str | None:
    """Returns what `content_hash` gave for the files in that state, though they have changed or gone since."""
    digests = [_cached(stamp.real_path, cache_dir).get(stamp, "") for stamp in stamps]
    return _joined(digests) if digests and all(digests) else None


def last_hashed(path: Path, cache_dir: Path) -> tuple[Stamp, ...]:
    """Returns the state in which a model's files were last hashed, if they all were."""
    states = [list(_cached(Path(os.path.realpath(file)), cache_dir)) for file in _shard_paths(path)]
    return tuple(stamps[-1] for stamps in states) if all(states) else ()


def _joined(digests: Sequence[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def _cached(real_path: Path, cache_dir: Path) -> dict[Stamp, str]:
    try:
        text = (cache_dir / content_id(str(real_path))).read_text(errors="replace")
    except OSError:
        return {}
    return {Stamp(real_path, int(size), int(mtime)): digest for size, mtime, digest in _HASHED.findall(text)}


def _file_hash(path: Path, cache_dir: Path) -> str:
    cache_dir.mkdir(parents=True, exist_ok=True)
    with (cache_dir / content_id(str(path.resolve()))).open("a") as entry:
        with contextlib.suppress(OSError):  # without locks, the worst is that two callers both read the file
            fcntl.flock(entry, fcntl.LOCK_EX)
        stamp = Stamp.of(path)
        if digest := _cached(stamp.real_path, cache_dir).get(stamp):
            return digest
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        entry.write(f"\n{stamp.size} {stamp.mtime_ns} {digest}")  # on its own line, even after a torn one
        return digest
