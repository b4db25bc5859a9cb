"""Which files llama.cpp's programs load. glibc's loader lists them without running any of their code.

So the answer needs no GPU, is the same every time, and is there for a program that crashes at its start.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath

from gpubench_ops.host.place_files import STAT, PlaceFile, PlaceFiles
from gpubench_ops.llama.logs.loader import listed_libraries, unreadable_library
from gpubench_ops.records.libraries import MISSING, UNREADABLE, libraries_field

OWN_LIBRARIES = ("libllama", "libggml", "libmtmd")
OWN_LIBRARY_GLOBS = " ".join(f'"$near"/{name}*.so*' for name in OWN_LIBRARIES)  # for a shell that sets $near
LIBC = "libc.so.6"
# They have to match the environment's loader, so none can be kept.
_GLIBC = re.compile(r"ld-linux|ld64\.|lib(?:c|m|mvec|dl|rt|pthread|util|resolv|anl|nss_\w+)\.so")
_GLIBC_SHOWN = (LIBC, "libm.so.6")  # the others change with these
# They have to match the kernel's module, and the fingerprint's `driver` names them.
_DRIVER = re.compile(r"lib(?:cuda\.so|nvidia-|dxcore\.so)")
# Arguments: folders to search first, then each program's name, path and preloads. ggml opens the backends that lie
# beside the real program, so they are listed too. A program that is not glibc's would run, and is left alone.
LIST_SCRIPT = rf"""search=$1${{1:+${{LD_LIBRARY_PATH:+:}}}}$LD_LIBRARY_PATH; shift
list() {{ LD_TRACE_LOADED_OBJECTS=1 LD_LIBRARY_PATH=$search LD_PRELOAD=$LD_PRELOAD${{preload:+:$preload}} "$@" 2>&1; }}
report=$(folder=; echo "cwd $PWD"; while [ $# -gt 0 ]; do
  name=$1 path=$2 preload=$3 listing=; shift 3
  real=$(readlink -f "$path") || continue
  echo "program $name $real"
  if [ "$(head -c 2 "$real" | tr -cd '#!')" = '#!' ]; then echo script
  elif grep -aq /ld-linux "$real"; then listing=$(list "$real" --version); printf '%s\n' "$listing"; fi
  [ "${{real%/*}}" != "$folder" ] || continue
  folder=${{real%/*}} preload=
  loader=$(printf '%s\n' "$listing" | sed -n 's,^[^/]*\(/.*/ld-linux[^ ]*\) (0x.*,\1,p' | sed 's/.* => //')
  echo "folder $folder"
  for file in "$folder"/libggml-*.so; do [ -f "$file" ] && [ -n "$loader" ] && list "$loader" "$file"; done
  for file in bench completion cli perplexity server; do echo "installed $folder/llama-$file"; done
  for near in "$folder" "$folder"/../lib*/ "$folder"/../lib/*-linux-gnu/ "$folder"/../lib/*-linux-gnu/llama; do
    for file in {OWN_LIBRARY_GLOBS}; do echo "installed $file"; done
  done
done)
printf '%s\n' "$report"
set -f; IFS='
'
{STAT} $(printf '%s\n' "$report" | sed -n 's/^program [^ ]* //p; s/^installed //p
  s/^[[:space:]]\(.* => \)\{{0,1\}}\(.*\) (0x.*/\2/p' | sed "\,^/,!s,^,./," | sort -u)"""


def is_own(name: str) -> bool:
    return name.startswith(OWN_LIBRARIES)


def can_be_kept(name: str) -> bool:
    """Tells whether a library is neither llama.cpp's own nor one that only today's version of will do."""
    return not (is_own(name) or _GLIBC.match(name) or _DRIVER.match(name))


@dataclass(frozen=True)
class Launch:
    """Compiled programs by name, and what a script in front of them tells the loader."""

    paths: Mapping[str, str]
    search_first: Sequence[str] = ()
    preloads: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by program


@dataclass(frozen=True)
class Linked:
    """One program, with its dynamic backends."""

    program: PlaceFile
    is_script: bool
    installed: Sequence[PlaceFile]  # llama.cpp's files in its folder and the `lib` beside that, loaded or not
    libraries: Mapping[str, PlaceFile | None]  # by name, in the loader's order; None if it finds none
    unreadable: str | None

    @property
    def own_libraries(self) -> list[PlaceFile]:
        return [file for name, file in self.libraries.items() if file and is_own(name)]


Linkage = Mapping[str, Linked]  # by program


def read_linkage(files: PlaceFiles, launch: Launch) -> Linkage:
    words = [
        w
        for name, path in launch.paths.items()
        for w in (name, path, ":".join(launch.preloads.get(name, ())))
    ]
    return parse_linkage(
        files, files.output(LIST_SCRIPT, ":".join(launch.search_first), *words) if words else ""
    )


def parse_linkage(files: PlaceFiles, text: str) -> Linkage:
    """Reads what LIST_SCRIPT printed."""
    head, *parts = re.split(r"^(program \S+|folder) (.+)$", text, flags=re.MULTILINE)
    cwd = "".join(re.findall(r"^cwd (.+)", head, re.MULTILINE))
    found = {
        path.removeprefix("./"): replace(file, path=str(PurePosixPath(cwd, path)))
        for path, file in files.listed_in(text).items()
    }
    sections = list(zip(parts[::3], parts[1::3], parts[2::3], strict=True))
    folders = {path: listing for kind, path, listing in sections if kind == "folder"}
    return {
        kind.split()[1]: _linked(found[path], listing, folders.get(path.rpartition("/")[0], ""), found)
        for kind, path, listing in sections
        if kind != "folder" and path in found
    }


def _linked(program: PlaceFile, listing: str, of_folder: str, found: Mapping[str, PlaceFile]) -> Linked:
    # A backend finds loaded what the program has loaded.
    paths = listed_libraries(listing)
    paths |= {name: path for name, path in listed_libraries(of_folder).items() if paths and name not in paths}
    installed = re.findall(r"^installed (.+)", of_folder, re.MULTILINE)
    return Linked(
        program,
        is_script=listing.startswith("\nscript"),
        installed=[found[path] for path in installed if path in found],
        libraries={
            name: found[path] if path else None for name, path in paths.items() if not path or path in found
        },
        unreadable=unreadable_library(listing + of_folder),
    )


def all_libraries(programs: Iterable[Linked]) -> dict[str, PlaceFile | None]:
    """Returns the libraries of several programs. One that any of them misses is missing."""
    libraries: dict[str, PlaceFile | None] = {}
    for name, file in (item for linked in programs for item in linked.libraries.items()):
        libraries[name] = file and libraries.get(name, file)
    return libraries


def describe_libraries(files: PlaceFiles, programs: Sequence[Linked]) -> str | None:
    """Returns the fingerprint's `libraries` for these programs, or None if the loader lists none."""
    if unreadable := [linked.unreadable for linked in programs if linked.unreadable]:
        return libraries_field(dict.fromkeys(unreadable, UNREADABLE))
    shown = {
        name: file
        for name, file in all_libraries(programs).items()
        if can_be_kept(name) or name in _GLIBC_SHOWN or (is_own(name) and file is None)
    }
    hashes = files.hashes(filter(None, shown.values()))
    if not shown or any(file and file not in hashes for file in shown.values()):
        return None
    return libraries_field({name: hashes[file] if file else MISSING for name, file in shown.items()})
