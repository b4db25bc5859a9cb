"""What one llama.cpp tree calls its programs and its CMake options. They moved in June 2024 and in May 2025."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from gpubench_ops.llama.backends import cmake_switches
from gpubench_ops.llama.install import TEST_PROGRAMS
from gpubench_ops.records import Backend

_OLDEST_NAMES = {"llama-cli": "main", "llama-perplexity": "perplexity", "llama-server": "server"}


class TreeLayout:
    def __init__(self, source: Path) -> None:
        self._source = source
        files = sorted([*source.rglob("CMakeLists.txt"), *source.rglob("*.cmake")])
        self._cmake_text = b"\0".join(file.read_bytes() for file in files if file.is_file())

    @property
    def cmake_digest(self) -> str:
        return hashlib.sha256(self._cmake_text).hexdigest()

    def targets(self, programs: Iterable[str]) -> dict[str, str]:
        """Returns the CMake target of each of these programs, and of the one that completes a prompt."""
        has_completion = (self._source / "tools/completion").is_dir()
        names = {*programs} - {"llama-completion"} | {"llama-completion" if has_completion else "llama-cli"}
        # A commit from before a test program was written still serves the other suites.
        names -= {name for name in TEST_PROGRAMS if not (self._source / "tests" / f"{name}.cpp").exists()}
        declared = set(map(bytes.decode, re.findall(rb"set\(TARGET (\S+)\)", self._cmake_text)))
        return {
            name: _OLDEST_NAMES[name]
            if _OLDEST_NAMES.get(name) in declared and name not in declared
            else name
            for name in sorted(names)
        }

    def options(self, backend: Backend, bin_dir: str) -> dict[str, str]:
        """Returns the options that this tree needs beside today's."""
        options = {}
        if (self._source / "examples/llama-bench").is_dir():
            options = {"LLAMA_BUILD_EXAMPLES": "ON", "CMAKE_LIBRARY_OUTPUT_DIRECTORY": bin_dir}
        declared = re.findall(rb"^\s*option *\( *(\w+)", self._cmake_text, re.MULTILINE)
        switch = next((name for name in cmake_switches(backend) if name.encode() in declared), None)
        return options | ({switch: "ON"} if switch and backend != "cpu" else {})
