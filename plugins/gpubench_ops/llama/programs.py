"""What a folder of llama.cpp's programs holds, less the build stamp. Builds that hold the same cannot differ."""

import hashlib
import re
from collections.abc import Collection
from pathlib import Path

from gpubench_ops.llama.dialect import COMPLETION_PROGRAMS
from gpubench_ops.llama.stamp import ELF, without_stamp
from gpubench_ops.records import Record, content_id

# The files that only one program loads. Any other file counts for all of them.
_OWN_FILES = {
    "llama-bench": re.compile(r"llama-bench|libllama-bench-impl\.so"),
    "llama-perplexity": re.compile(r"llama-perplexity|libllama-perplexity-impl\.so"),
    "test-backend-ops": re.compile("test-backend-ops"),
    "test-export-graph-ops": re.compile("test-export-graph-ops"),
    "llama-server": re.compile(r"llama-server|libllama-server-impl\.so|libmtmd\.so[.0-9]*"),
}
_VERSIONED = re.compile(r".+\.so\.[.0-9]+")


class Programs(Record):
    setup: str  # stands for all else that they depend on
    files: dict[str, str]  # each one's hash

    @classmethod
    def read(cls, folder: Path, commit: str | None, setup: object) -> "Programs | None":
        """Returns None if it holds a script, which may start anything, or a file cannot be read."""
        try:
            paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
            real = {path: path.resolve(strict=True) for path in paths if path.suffix != ".gguf"}
            programs = {file for path, file in real.items() if path.name.startswith("llama-")}
            hashes = {}
            for file in set(real.values()):
                if not file.is_file():
                    return None
                data = file.read_bytes()
                if data.startswith(b"#!") or (file in programs and not data.startswith(ELF)):
                    return None
                hashes[file] = hashlib.sha256(without_stamp(data, commit)).hexdigest()
        except (OSError, RuntimeError):  # the latter is a loop of links
            return None
        # A library is loaded by its link. The file's own name may hold the build number.
        linked = {
            file for path, file in real.items() if path.is_symlink() and _VERSIONED.fullmatch(path.name)
        }
        files = {
            str(path.relative_to(folder)): hashes[file]
            for path, file in real.items()
            if path.is_symlink() or not (file in linked and _VERSIONED.fullmatch(path.name))
        }
        return cls(setup=content_id(setup), files=files)

    def id_for(self, programs: Collection[str]) -> str | None:
        """Returns what is equal for two builds only if these programs are. None if one of them is not there."""
        spellings = (COMPLETION_PROGRAMS if name in COMPLETION_PROGRAMS else (name,) for name in programs)
        if not all(self.files.keys() & names for names in spellings):
            return None
        unused = [files for program, files in _OWN_FILES.items() if program not in programs]
        used = {
            name: digest
            for name, digest in self.files.items()
            if not any(files.fullmatch(name) for files in unused)
        }
        return content_id(self.setup, used)
