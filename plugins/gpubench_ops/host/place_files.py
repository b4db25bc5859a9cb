"""Files as a place sees them, and what they hold. A file is read once, until it changes."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.host.supervisor import Command, Supervisor
from gpubench_ops.records import content_id

STAT = "stat -Lc 'file %s|%y|%i|%n' --"  # prints what `PlaceFiles.listed_in` reads
_LOOK = f"""for path; do
  if [ -d "$path" ]; then find -L "$path" -type f -exec {STAT} {{}} +; else {STAT} "$path"; fi
done"""
_HASH = 'sha256sum <"$file" | sed "s/ .*//"'
_NAMED_LIBRARIES = r"""LC_ALL=C grep -aoE 'lib[A-Za-z0-9_+-]+\.so[.0-9]*' "$file" | sort -u | tr '\n' ' '"""
_TIMEOUT_S = 1800  # a GPU runtime has several GiB
_AT_ONCE = 500  # a command line has a limit


@dataclass(frozen=True)
class PlaceFile:
    path: str
    size: int
    stamp: str  # changes with the contents
    inode: str = field(compare=False, repr=False)  # shared by a file's names, but only within one container


class PlaceFiles:
    def __init__(self, supervisor: Supervisor, mounts: Sequence[Path] = ()) -> None:
        self._supervisor = supervisor
        self._mounts = mounts

    def output(self, script: str, *arguments: str) -> str:
        """Returns what a shell script prints, even if it fails."""
        argv = ["sh", "-c", script, "sh", *arguments]
        finished = self._supervisor.run(
            Command(argv, "files", _TIMEOUT_S, mounts=self._mounts, sampled=False)
        )
        finished.raise_if_interrupted()
        return finished.stdout.replace("\r\n", "\n")

    def listed_in(self, text: str) -> dict[str, PlaceFile]:
        """Returns the files that STAT printed, by path."""
        launcher = self._supervisor.launcher
        # An image may give all its files one date, and each of its containers may give them other inodes.
        image = launcher.image_id if launcher.place.image else None
        return {
            path: PlaceFile(path, int(size), f"{size} {changed} {image or inode}", inode)
            for size, changed, inode, path in re.findall(
                r"^file (\d+)\|(.*?)\|(\d+)\|(.+)$", text, re.MULTILINE
            )
        }

    def look(self, paths: Iterable[str]) -> dict[str, PlaceFile]:
        """Returns those of the paths that are files, and all files under those that are folders."""
        return self.listed_in(self.output_for_each(_LOOK, list(paths)))

    def hashes(self, files: Iterable[PlaceFile]) -> dict[PlaceFile, str]:
        """Returns the SHA-256 of each file that can be read."""
        return self._answers(_HASH, files)

    def named_libraries(self, files: Iterable[PlaceFile]) -> dict[PlaceFile, list[str]]:
        """Returns the libraries whose names each file holds: those that it links, and those that it may open."""
        return {file: names.split() for file, names in self._answers(_NAMED_LIBRARIES, files).items()}

    def output_for_each(self, script: str, words: Sequence[str], *first: str) -> str:
        """Runs a script that loops over its arguments, as many times as these words need."""
        batches = (words[start : start + _AT_ONCE] for start in range(0, len(words), _AT_ONCE))
        return "".join(self.output(script, *first, *batch) for batch in batches)

    def _answers(self, question: str, files: Iterable[PlaceFile]) -> dict[PlaceFile, str]:
        place = self._supervisor.launcher.place
        cached = state_folder("cache", "files") / content_id(
            question, place.container, place.image, place.prefix
        )
        known: dict[str, list[str]] = {}
        with suppress(OSError, ValueError):
            known = json.loads(cached.read_bytes())
        stamps = {file: [file.stamp] for file in files}
        if new := {
            file.path: file for file, stamp in stamps.items() if known.get(file.path, [])[:1] != stamp
        }:
            script = f'for file; do printf "answer %s|%s\\n" "$({question})" "$file"; done'
            text = self.output_for_each(script, list(new))
            for answer, path in re.findall(r"^answer ([^|\n]+)\|(.+)$", text, re.MULTILINE):
                known[path] = [new[path].stamp, answer]
            write_atomically(cached, json.dumps(known))
        return {
            file: known[file.path][1]
            for file, stamp in stamps.items()
            if known.get(file.path, [])[:1] == stamp
        }
