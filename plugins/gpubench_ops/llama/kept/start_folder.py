"""A folder that runs a kept copy with a choice of its kept libraries, and today's for the rest.

Its `files` are hard links to the copy's. Symbolic ones would not do, since ggml, MKL and rocBLAS look for their
other parts beside their real selves. A script for each program tells the loader where to look.
"""

import os
import shlex
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gpubench_ops.home import write_atomically
from gpubench_ops.host.place_files import PlaceFile, PlaceFiles
from gpubench_ops.host.supervisor import Supervisor
from gpubench_ops.llama.kept.copies import Copy, take_over
from gpubench_ops.llama.linkage import LIBC, Launch, Linkage, all_libraries, can_be_kept, is_own, read_linkage
from gpubench_ops.records import Record, content_id, new_id

_FILES = "files"
# ggml also opens the backends in the working folder, which in the official images are today's.
_SCRIPT = """#!/bin/sh
files={files}
export LD_LIBRARY_PATH={search}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"
{preloading}
for backend in libggml-*.so; do [ ! -e "$backend" ] || cd "$files" || exit; done
exec "$files"/{name} "$@"
"""


class Start(Record):
    name: str  # of its folder
    kept: tuple[str, ...]  # the linked libraries that are the copy's, and not today's
    launch: Launch


def linkage_of(supervisor: Supervisor, copy: Copy, start: Start) -> Linkage:
    return read_linkage(PlaceFiles(supervisor, [copy.starts / start.name]), start.launch)


def lay_out(
    supervisor: Supervisor, copy: Copy, kept: Collection[str], today: Linkage
) -> tuple[Start, Linkage]:
    """Makes the folder in which a copy runs with these of its libraries. Returns it, and what its programs load."""
    todays = all_libraries(today.values())
    libraries = copy.contents().libraries
    sources = {name: copy.libraries / digest for one in kept for name, digest in libraries[one].items()}
    sources |= {path.name: path for path in copy.files.iterdir() if path.exists()}
    name = content_id(str(copy.folder), sources, todays)
    folder = copy.starts / name
    _link(sources, folder)
    inside = PurePosixPath(supervisor.launcher.inside(folder), _FILES)
    paths = {program: str(inside / program) for program in copy.programs()}
    start = Start(name=name, kept=sorted(kept), launch=Launch(paths, [str(inside), *_folders(todays)]))
    linkage = linkage_of(supervisor, copy, start)
    # An RPATH comes before LD_LIBRARY_PATH, but not before a library that is loaded already.
    preloads = {
        program: [
            str(inside / library)
            for library, file in linked.libraries.items()
            if library in sources and file and file.path != str(inside / library)
        ]
        for program, linked in linkage.items()
    }
    if any(preloads.values()):
        start = start.replace(launch=Launch(paths, start.launch.search_first, preloads))
        linkage = linkage_of(supervisor, copy, start)
    for program in paths:
        write_atomically(folder / program, _script(program, inside, start.launch), mode=0o777)
    return start, linkage


def _folders(libraries: Mapping[str, PlaceFile | None]) -> list[str]:
    """Returns where today's llama.cpp has its libraries. The system's own folder stays last, as it is for that."""
    folders = {name: file.path.rpartition("/")[0] for name, file in libraries.items() if file}
    wanted = (folder for name, folder in folders.items() if can_be_kept(name) or is_own(name))
    return [folder for folder in dict.fromkeys(wanted) if folder != folders.get(LIBC)]


def _link(sources: Mapping[str, Path], folder: Path) -> None:
    if not folder.is_dir():
        draft = folder.with_name(new_id())
        for name, source in sources.items():
            target = draft / _FILES / name
            target.parent.mkdir(parents=True, exist_ok=True)
            take_over(source.resolve())
            os.link(source.resolve(), target)
        with suppress(OSError):  # another job made it meanwhile
            draft.rename(folder)
    os.utime(folder)


def _script(program: str, files: PurePosixPath, launch: Launch) -> str:
    preloads = shlex.quote(":".join(launch.preloads.get(program, ())))
    preloading = f'export LD_PRELOAD="${{LD_PRELOAD:+$LD_PRELOAD:}}"{preloads}'
    return _SCRIPT.format(
        files=shlex.quote(str(files)),
        search=shlex.quote(":".join(launch.search_first)),
        preloading=preloading if launch.preloads.get(program) else "",
        name=shlex.quote(program),
    )
