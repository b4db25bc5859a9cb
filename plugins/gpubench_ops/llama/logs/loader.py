"""Which files a process loads, from the trace and the listing of glibc's loader, and from llama.cpp's own log."""

import re
from pathlib import PurePosixPath

from gpubench_ops.llama.logs.text import plain

TRACING_VARIABLES = {"LD_DEBUG": "files,libs"}
_LOADED = re.compile(
    r"(?:\tcalling init: |\tinitialize program: |load_backend: loaded \S+ backend from )(.+)$", re.MULTILINE
)
_LISTED = re.compile(r"^\t(?:(.+) => )?(?:not found|(.+) \(0x[0-9a-f]+\))$", re.MULTILINE)
_NEEDED_BY_LLAMA = re.compile(r"^ *(\d+):\tfile=.*;  needed by (.*llama-[^/]*) \[0\]$", re.MULTILINE)


def loaded_files(text: str) -> list[PurePosixPath]:
    """Returns the programs and libraries that a log names as loaded, in order, each once."""
    return list(dict.fromkeys(map(PurePosixPath, _LOADED.findall(plain(text)))))


def without_trace(text: str) -> str:
    return re.sub(r" *\d+:\t.*\n", "", plain(text))


def listed_libraries(listing: str) -> dict[str, str | None]:
    """Returns each library's path from what `ldd` prints, or None for one that is not found."""
    paths: dict[str, str | None] = {}
    for name, path in _LISTED.findall(listing):
        name = PurePosixPath(name or path).name
        paths[name] = paths.get(name) or path.removeprefix("./") or None
    return paths


def unreadable_library(listing: str) -> str | None:
    """Returns the library that is so damaged that the loader listed nothing."""
    found = re.search(r"error while loading shared libraries: (.+?): ", listing)
    return PurePosixPath(found[1]).name if found else None


def wrapped_program(trace: str) -> tuple[str, list[str]] | None:
    """Returns the compiled program that a traced script started, and the LD_LIBRARY_PATH that it had."""
    if not (started := _NEEDED_BY_LLAMA.search(trace := plain(trace))):
        return None
    searched = rf"^ *{started[1]}:\t search path=(.*?)\t+\(LD_LIBRARY_PATH\)"
    found = re.search(searched, trace[started.start() :], re.MULTILINE)
    return started[2], found[1].split(":") if found else []
