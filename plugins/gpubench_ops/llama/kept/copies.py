"""A kept copy's folder in the build cache."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from gpubench_ops.home import draft_of, home, write_atomically
from gpubench_ops.llama.build import cache
from gpubench_ops.records import Environment, Record, content_id
from gpubench_ops.records.commits import same_commit


class Contents(Record):
    loads: tuple[str, ...] = ()  # those of llama.cpp's libraries that it loaded when it was new
    # For each library that it links: that file and the others that it needs, by name, with their hashes.
    libraries: dict[str, dict[str, str]] = {}
    kept_for: str | None = None  # the environment's `libraries` when these were last brought up to date


@dataclass(frozen=True)
class Copy:
    folder: Path

    @property
    def build(self) -> str:
        return self.folder.name.partition(".")[0]

    @property
    def files(self) -> Path:
        """Holds the programs and llama.cpp's libraries."""
        return self.folder / "bin" / "files"

    @property
    def libraries(self) -> Path:
        """Holds the other libraries by hash, as hard links into the cache's store."""
        return self.folder / cache.LIBRARIES

    @property
    def starts(self) -> Path:
        """Holds a folder for each way in which it was started lately."""
        return self.folder / "starts"

    def programs(self) -> list[str]:
        return sorted(path.name for path in self.files.iterdir() if not path.name.startswith(("lib", ".")))

    def contents(self) -> Contents:
        try:
            contents = Contents.model_validate_json((self.folder / "contents.json").read_bytes())
        except (OSError, ValidationError):
            return Contents()
        return contents if self.libraries.is_dir() else Contents(loads=contents.loads)

    def note(self, **fields: object) -> None:
        write_atomically(self.folder / "contents.json", self.contents().replace(**fields).model_dump_json())


def take_over(path: Path) -> None:
    """Makes a file this user's. Linux refuses a hard link to one that a container's root has written."""
    if path.stat().st_uid != os.geteuid():
        with draft_of(path) as draft:
            shutil.copy(path, draft)


def _key(environment: Environment) -> str:
    """Leaves out the place and `bin_dir`, since an upgrade may well change them."""
    return content_id(environment.label, environment.backend)


def folder_for(environment: Environment, build: str) -> Path:
    return home() / "builds" / "kept" / f"{build}.{_key(environment)}"


def find_copy(environment: Environment, build: str) -> Copy | None:
    copies = map(Copy, home().glob(f"builds/kept/*.{_key(environment)}"))
    return next((copy for copy in copies if copy.files.is_dir() and same_commit(copy.build, build)), None)


def has_copy(environment: Environment, build: str) -> bool:
    """Tells whether a copy of this build is on disk. It starts nothing, so the copy may yet fail to run."""
    return find_copy(environment, build) is not None
