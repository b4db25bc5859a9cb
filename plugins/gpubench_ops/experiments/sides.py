"""What somebody means by the two sides of a comparison: revisions, working trees, programs or containers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.experiments.builds import at_commit
from gpubench_ops.llama.build.git_mirror import GitMirror, git
from gpubench_ops.llama.build.source import resolve
from gpubench_ops.records import Job, Revision, Source
from gpubench_ops.records.commits import SNAPSHOT_PREFIX, same_commit, short

_PROGRAMS = ("llama-bench", "llama-server", "llama-completion", "llama-cli")
_CONTAINER = re.compile(r"(toolbox|distrobox|podman|docker):(?://)?([^\s-]\S*)")
_HASH = re.compile(rf"[0-9a-f]{{7,40}}|{SNAPSHOT_PREFIX}[0-9a-f]+")


@dataclass(frozen=True)
class Side:
    """One side as it was typed. With none of the other fields, it is a revision or an environment."""

    name: str
    tree: Path | None = None
    programs: Path | None = None
    container: tuple[str, str] | None = None  # its kind, and its name or image

    @property
    def is_revision(self) -> bool:
        return not (self.tree or self.programs or self.container)


def parse_side(name: str) -> Side:
    """A folder needs a slash or a dot in front, as `./build/bin`, unless it plainly holds llama.cpp."""
    if found := _CONTAINER.fullmatch(name):
        return Side(name, container=(found[1], found[2]))
    folder = Path(name).expanduser().resolve()
    is_spelt_as_path = name.startswith(("/", ".", "~"))
    if (folder / "CMakeLists.txt").is_file() and (is_spelt_as_path or _is_llama_tree(folder)):
        return Side(name, tree=folder)
    for programs in (folder, folder / "bin"):
        if any((programs / program).is_file() for program in _PROGRAMS):
            return Side(name, programs=programs)
    if is_spelt_as_path and not (folder / ".git").exists():
        cause = "holds neither llama.cpp's programs nor a source tree" if folder.is_dir() else "is no folder"
        raise InputError.at(folder, None, cause)
    return Side(name, tree=folder if is_spelt_as_path else None)


def _is_llama_tree(folder: Path) -> bool:
    with suppress(OSError):
        return bool(re.search(rb'project\("?llama\.cpp', (folder / "CMakeLists.txt").read_bytes()))
    return False


def checkout_of(sides: Sequence[Side]) -> Path | None:
    """Returns the git checkout that revisions are sought in first: a side's own, or the llama.cpp that we are in."""
    tree = next((side.tree for side in sides if side.tree), None)
    with suppress(JobFailed):
        top = Path(git(tree or Path.cwd(), "rev-parse", "--show-toplevel"))
        return top if top == tree or (tree is None and _is_llama_tree(top)) else None
    return None


def _in_checkout(checkout: Path, name: str) -> str | None:
    with suppress(JobFailed):
        return git(checkout, "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}")
    return None


def _merge_base(folder: Path | GitMirror, old: str, new: str) -> str | None:
    """Returns where two commits parted, or None if one descends from the other or they have no common past."""
    with suppress(JobFailed):
        base = (
            git(folder, "merge-base", old, new) if isinstance(folder, Path) else folder.merge_base(old, new)
        )
        return None if base in (old, new) else base
    return None


@dataclass(frozen=True)
class Builds:
    """The two sides as builds of one source. A folder of programs has no revision."""

    sides: tuple[Side, Side]
    revisions: tuple[Revision | None, Revision | None]
    notes: tuple[str, ...] = ()

    def jobs(self, job: Job) -> tuple[Job, Job]:
        def on(side: Side, revision: Revision | None) -> Job:
            if side.programs:
                return job.replace(
                    environment=job.environment.replace(bin_dir=str(side.programs), build=False)
                )
            assert revision
            return job.replace(revision=revision) if revision.subject else at_commit(job, revision.commit)

        return on(self.sides[0], self.revisions[0]), on(self.sides[1], self.revisions[1])


def resolve_builds(old: Side, new: Side, source: Source | None, *, exact: bool) -> Builds:
    """Unless `exact`, a branch is compared with the commit at which it left the old side. Raises InputError."""
    sides, project = (old, new), source.project if source else None
    checkout = checkout_of(sides) if project is None or old.tree or new.tree else None
    checkout = checkout or (source.path if source else None)
    named = [side.name for side in sides if side.is_revision]
    local = {name: checkout and _in_checkout(checkout, name) for name in named}
    if checkout and all(local.values()):
        source = Source(path=checkout, project=project)
    else:
        checkout = None

    def revision(side: Side) -> Revision | None:
        try:
            if side.tree:
                return resolve(Source(path=side.tree, project=project))
            if side.programs:
                return None
            assert source
            if side.name.startswith(SNAPSHOT_PREFIX):
                return Revision(source=source, commit=side.name)
            if source.archive:
                raise InputError(f"{side.name}: the source is an archive, which has no revisions")
            return GitMirror(source).named(str(local[side.name]) if checkout else side.name)
        except JobFailed as failure:
            raise InputError(f"{side.name}: {failure.reason}") from None

    before, after, notes = revision(old), revision(new), []
    if before and after and source and old.is_revision and not (exact or _HASH.fullmatch(old.name)):
        tip = _in_checkout(new.tree, "HEAD") if new.tree else after.commit
        if tip and (base := _merge_base(checkout or GitMirror(source), before.commit, tip)):
            before = GitMirror(source).revision(base)
            notes.append(
                f"{old.name} has moved on, so the old side is {short(base)}, where {new.name} left it."
                f" --exact compares with {old.name} itself."
            )
    if checkout and new.is_revision and local[new.name] == _in_checkout(checkout, "HEAD"):
        has_edits = git(checkout, "status", "--porcelain", "--untracked-files=no")
        notes += ["The checkout's uncommitted edits are left out: give its folder to measure them."] * bool(
            has_edits
        )
    if (before and after and same_commit(before.commit, after.commit)) or (old.programs and old == new):
        raise InputError(" ".join([f"{old.name} and {new.name} are the same commit.", *notes]))
    return Builds(sides, (before, after), tuple(notes))
