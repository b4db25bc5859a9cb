"""Keeps the other libraries that a copy runs with, for the night on which an upgrade takes them away."""

import hashlib
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gpubench_ops.errors import BadEnvironment
from gpubench_ops.home import state_folder
from gpubench_ops.host.place_files import PlaceFile, PlaceFiles
from gpubench_ops.host.supervisor import Supervisor
from gpubench_ops.llama.build import cache
from gpubench_ops.llama.kept.copies import Copy, take_over
from gpubench_ops.llama.linkage import Linkage, all_libraries, can_be_kept
from gpubench_ops.records import new_id

# Arguments: the target, then HASH:PATH for each file.
_COPY = 'to=$1; shift; for word; do cp -L "${word#*:}" "$to/${word%%:*}" 2>&1; done'


def keep_libraries(supervisor: Supervisor, copy: Copy, linkage: Linkage) -> None:
    """Makes the libraries in `linkage` the copy's own. Raises JobFailed or OSError, and then it has its old ones."""
    files = PlaceFiles(supervisor)
    linked = {
        name: file for name, file in all_libraries(linkage.values()).items() if file and can_be_kept(name)
    }
    parts = _with_parts(files, linked)
    hashes = files.hashes(file for named in parts.values() for file in named.values())
    if unread := [file for file in linked.values() if file not in hashes]:
        raise BadEnvironment(f"sha256sum cannot read {unread[0].path}")
    libraries = {
        name: {part: hashes[file] for part, file in named.items() if file in hashes}
        for name, named in parts.items()
    }
    # Another name of a linked library goes with that one. A second OpenMP runtime, for one, ends the process.
    owners = {hashes[file]: name for name, file in linked.items()}
    for name, named in libraries.items():
        for part in [part for part, digest in named.items() if part != name and digest in owners]:
            digest = named.pop(part)
            libraries[owners[digest]][part] = digest
    wanted = {digest: file for file, digest in hashes.items()}
    _store(supervisor, copy, wanted)
    copy.note(libraries=libraries)
    for old in [path for path in copy.libraries.iterdir() if path.name not in wanted]:
        old.unlink()


def _with_parts(files: PlaceFiles, linked: Mapping[str, PlaceFile]) -> dict[str, dict[str, PlaceFile]]:
    """Returns each library with what it opens only once it has work to do, by their paths from its folder.

    Those are the libraries beside it whose names it holds, as MKL does its kernels', and a folder of its own name,
    as `rocblas`.
    """
    parts = {name: {name: file} for name, file in linked.items()}
    folders = {name: PurePosixPath(file.path).parent for name, file in linked.items()}
    unread = {name: [file] for name, file in linked.items()}
    while any(unread.values()):
        named = files.named_libraries(file for own in unread.values() for file in own)
        paths = {
            name: {
                other: str(folders[name] / other)
                for file in own
                for other in named.get(file, ())
                if can_be_kept(other) and other not in linked and other not in parts[name]
            }
            for name, own in unread.items()
        }
        found = files.look({path for own in paths.values() for path in own.values()})
        for name, own in paths.items():
            parts[name] |= (new := {other: found[path] for other, path in own.items() if path in found})
            unread[name] = list(new.values())
    data = {name: folders[name] / name.removeprefix("lib").partition(".so")[0] for name in linked}
    for path, file in files.look(f"{folder}/" for folder in data.values()).items():
        for name in (name for name, folder in data.items() if PurePosixPath(path).is_relative_to(folder)):
            parts[name][str(PurePosixPath(path).relative_to(folders[name]))] = file
    return parts


def _store(supervisor: Supervisor, copy: Copy, wanted: Mapping[str, PlaceFile]) -> None:
    """Links each file into the copy, from the store or else from the environment."""
    store, draft = cache.library_store(), copy.folder / new_id()
    draft.mkdir()
    try:
        for digest in wanted:
            with suppress(FileNotFoundError):
                os.link(store / digest, draft / digest)  # which also holds it while room is made
        new = {digest: file for digest, file in wanted.items() if not (draft / digest).exists()}
        _make_room(sum(file.size for file in new.values()), sum(file.size for file in wanted.values()))
        words = [f"{digest}:{file.path}" for digest, file in new.items()]
        said = PlaceFiles(supervisor, [draft]).output_for_each(
            _COPY, words, supervisor.launcher.inside(draft)
        )
        for digest, file in new.items():
            if not _has_hash(draft / digest, digest):
                raise BadEnvironment(
                    said.strip().partition("\n")[0] or f"{file.path} changed while it was copied"
                )
            take_over(draft / digest)
        cache.flush(draft)
        for digest in new:
            with suppress(FileExistsError):  # another environment's job was first
                os.link(draft / digest, store / digest)
        copy.libraries.mkdir(exist_ok=True)
        for digest in wanted:
            (draft / digest).replace(copy.libraries / digest)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _has_hash(path: Path, digest: str) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == digest
    return False


def _make_room(new_bytes: int, all_bytes: int) -> None:
    """Takes the libraries from the least recently used copies that nothing needs, until the new ones fit."""
    limit = cache.limit_bytes() * cache.LIBRARY_SHARE
    spare = [Copy(entry) for entry in state_folder("builds", "kept").iterdir() if not cache.is_needed(entry)]
    spare.sort(key=lambda copy: copy.folder.stat().st_mtime, reverse=True)
    while new_bytes and (stored := cache.sweep_libraries()) + new_bytes > limit:
        if not spare or all_bytes > limit:
            raise BadEnvironment(
                f"they take {new_bytes / 2**20:,.0f} MiB, and {max(limit - stored, 0) / 2**20:,.0f} MiB are left"
                " for libraries; raise GPUBENCH_BUILD_CACHE_GIB"
            )
        oldest = spare.pop()
        used = oldest.folder.stat()
        for folder in (oldest.libraries, oldest.starts):
            shutil.rmtree(folder, ignore_errors=True)
        os.utime(oldest.folder, (used.st_atime, used.st_mtime))  # this was no use of it
