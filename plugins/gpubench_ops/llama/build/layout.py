"""What one llama.cpp tree calls its programs and its CMake options. They moved in June 2024 and in May 2025."""

import hashlib
import re
from pathlib import Path

from gpubench_ops.llama.backends import cmake_switches
from gpubench_ops.records import Backend

OLDEST_CLI = "main"


class TreeLayout:
    def __init__(self, source: Path) -> None:
        self._source = source
        files = sorted([*source.rglob("CMakeLists.txt"), *source.rglob("*.cmake")])
        self._cmake_text = b"\0".join(file.read_bytes() for file in files if file.is_file())

    @property
    def cmake_digest(self) -> str:
        return hashlib.sha256(self._cmake_text).hexdigest()

    @property
    def targets(self) -> list[str]:
        if (self._source / "tools/completion").is_dir():
            return ["llama-bench", "llama-completion"]
        return [
            "llama-bench",
            OLDEST_CLI if re.search(rb"set\(TARGET main\)", self._cmake_text) else "llama-cli",
        ]

    def options(self, backend: Backend, bin_dir: str) -> dict[str, str]:
        """Returns the options that this tree needs beside today's."""
        options = {}
        if (self._source / "examples/llama-bench").is_dir():
            options = {"LLAMA_BUILD_EXAMPLES": "ON", "CMAKE_LIBRARY_OUTPUT_DIRECTORY": bin_dir}
        declared = re.findall(rb"^\s*option *\( *(\w+)", self._cmake_text, re.MULTILINE)
        switch = next((name for name in cmake_switches(backend) if name.encode() in declared), None)
        return options | ({switch: "ON"} if switch and backend != "cpu" else {})
