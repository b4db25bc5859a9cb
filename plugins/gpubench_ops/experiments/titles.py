"""Names the sides of a measured comparison for its title: by branch, build or driver, and never by a path."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpubench_ops.errors import JobFailed
from gpubench_ops.experiments.driver_verdicts import differences, with_driver
from gpubench_ops.experiments.sides import Side, checkout_of
from gpubench_ops.llama.build.git_mirror import git
from gpubench_ops.records import Result
from gpubench_ops.records.change import Part
from gpubench_ops.records.commits import short


def _branch(checkout: Path | None) -> str | None:
    with suppress(JobFailed):
        if checkout and (checkout / ".git").exists():
            return git(checkout, "symbolic-ref", "--quiet", "--short", "HEAD")
    return None


def _build(results: Sequence[Result]) -> str | None:
    builds = (r.job.revision.commit if r.job.revision else r.fingerprint.build for r in results)
    return next((short(build) for build in builds if build), None)


def _folder(programs: Path) -> str | None:
    """Returns a name such as `build-cuda`. That of a home folder is its user's."""
    folder = programs.parent if programs.name == "bin" else programs
    return None if folder == Path.home() or folder.parent == Path("/home") else folder.name


def _names(
    side: Side, role: str, results: Sequence[Result], checkout: Path | None, by: str
) -> list[str | None]:
    """Returns the side's names, the best first. The last cannot be the other side's."""
    build = _build(results)
    if side.programs:
        folder = _folder(side.programs)
        named = build and f"build {build}"
        return [
            named,
            folder and " in ".join(filter(None, [named, folder])),
            f"the {role} {named or 'build'}",
        ]
    if by == "environment":
        return [with_driver(side.name, next(filter(None, (r.fingerprint.driver for r in results)), None))] * 3
    name: str | None = side.name
    if side.tree:
        name = _branch(side.tree)
        if name and git(side.tree, "status", "--porcelain"):
            name += " with edits"
    elif side.name.startswith(("HEAD", "@")):
        name = _branch(checkout) if side.name in ("HEAD", "@") else None
    name = name or build
    return [name, name and build and f"{name} ({build})", f"the {role} {name or 'build'}"]


def part_of(old: Side, new: Side, pairs: Sequence[tuple[Result, Result]], by: str, host: str) -> Part:
    checkout = checkout_of((old, new)) if by == "build" else None
    olds = _names(old, "old", [before for before, _ in pairs], checkout, by)
    news = _names(new, "new", [after for _, after in pairs], checkout, by)
    before, after = next((a, b) for a, b in zip(olds, news, strict=True) if a and b and a != b)
    return Part(by=by, old=before, new=after, host=host, changed=differences(pairs))
