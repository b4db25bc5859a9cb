"""Which files a process loaded, from the trace of glibc's loader and from llama.cpp's own log."""

import re
from pathlib import PurePosixPath

from gpubench_ops.llama.logs.text import plain

TRACING_VARIABLES = {"LD_DEBUG": "files"}
_LOADED = re.compile(
    r"(?:\tcalling init: |\tinitialize program: |load_backend: loaded \S+ backend from )(.+)$", re.MULTILINE
)


def loaded_files(text: str) -> list[PurePosixPath]:
    """Returns the programs and libraries that a log names as loaded, in order, each once."""
    return list(dict.fromkeys(map(PurePosixPath, _LOADED.findall(plain(text)))))


def without_trace(text: str) -> str:
    return re.sub(r" *\d+:\t.*\n", "", plain(text))
