"""Where a job runs, and which llama.cpp it runs there."""

from datetime import datetime
from pathlib import Path

from gpubench_ops.records.base import Record

Backend = str  # cpu, vulkan, cuda, hip, sycl, or any other of ggml's


class Place(Record):
    """How to start a command: on the host, in a container, or behind a command prefix."""

    kind: str = "host"
    container: str | None = None
    image: str | None = None
    options: tuple[str, ...] = ()
    prefix: tuple[str, ...] = ()
    variables: dict[str, str] = {}
    shown: tuple[str, ...] = ()  # patterns of the user's own variables whose values may be stored


class Origin(Record):
    """Where code comes from: exactly one of a git URL, a local tree and an archive."""

    git: str | None = None
    ref: str = "HEAD"
    path: Path | None = None
    archive: str | None = None
    sha256: str | None = None


class Source(Origin):
    project: str | None = None  # its name in the config, if it is the user's own code and not llama.cpp


class Revision(Record):
    """A source at one commit. For a tree or archive outside git, `commit` is a hash of its contents."""

    source: Source
    commit: str
    subject: str | None = None
    parent: str | None = None  # the first one
    merged: str | None = None  # the second, of a merge
    committed_at: datetime | None = None


class Recipe(Record):
    """How to build llama.cpp for an environment, or a project of the user's."""

    source: Source
    command: tuple[str, ...] = ()  # what builds a project, if anything does
    cmake: dict[str, str] = {}
    build_in: Place | None = None
    jobs: int | None = None
    timeout_s: float = 7200


class Environment(Record):
    """Runs its own llama.cpp (from `bin_dir`, else its PATH), unless a job names a revision to build."""

    name: str
    variant: str = ""
    place: Place = Place()
    backend: Backend = "cpu"
    device: str | None = None  # llama.cpp's name for it, such as Vulkan1
    bin_dir: str | None = None
    build: bool = False
    # The programs that its suites run; llama-completion goes without saying.
    programs: tuple[str, ...] = ("llama-bench",)
    recipe: Recipe | None = None
    python: str | None = None
    refresh: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.name}+{self.variant}" if self.variant else self.name

    @property
    def project(self) -> str | None:
        """The user's project that a job builds and runs here, in place of llama.cpp."""
        return self.recipe.source.project if self.recipe else None
