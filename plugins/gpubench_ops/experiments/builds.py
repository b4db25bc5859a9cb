"""Turns the names of builds into jobs that run them, and lists the commits between two."""

from itertools import pairwise

from gpubench_ops.analysis.verdict.evidence import Commit
from gpubench_ops.errors import BuildFailed, JobFailed
from gpubench_ops.llama import kept
from gpubench_ops.llama.build.git_mirror import GitMirror
from gpubench_ops.llama.build.source import revision_of
from gpubench_ops.records import Job, Recipe
from gpubench_ops.records.commits import is_commit, same_commit


def at_commit(job: Job, commit: str) -> Job:
    """Returns the job with this commit built in place of its llama.cpp. One that cannot be had fails as a build."""
    recipe = job.environment.recipe
    try:
        if recipe is None:
            raise BuildFailed(f"{job.environment.label} has no `source` to build from")
        return job.replace(revision=revision_of(recipe.source, commit), source_error=None)
    except JobFailed as failure:
        return job.replace(revision=None, source_error=failure.reason)


def sides_of(job: Job, old: str, new: str) -> tuple[Job, Job]:
    """Both sides are kept copies, or both are built from source: an image's build has options of its own."""
    environment = job.environment
    are_kept = not environment.build and all(kept.has_copy(environment, build) for build in (old, new))
    if are_kept or environment.recipe is None:
        return job.replace(kept=old), job.replace(kept=new)
    return at_commit(job, old), at_commit(job, new)


def _with_history(job: Job, *builds: str) -> Recipe | None:
    recipe = job.environment.recipe
    has_none = not recipe or recipe.source.archive or not all(map(is_commit, builds))
    return None if has_none else recipe


def reverted(job: Job, commit: str, build: str) -> str | None:
    """Returns the name of a build with a commit taken out, which is its own if it lacks it. None if git cannot."""
    if not (recipe := _with_history(job, commit, build)):
        return None
    try:
        revision = GitMirror(recipe.source).reverted(commit, build)
    except JobFailed:
        return None
    return None if revision is None else build if same_commit(revision.commit, build) else revision.commit


def commits_between(job: Job, old: str, new: str) -> list[Commit]:
    """Returns the commits from one build to another, or none if they have no git history. Raises JobFailed."""
    if not (recipe := _with_history(job, old, new)):
        return []
    mirror = GitMirror(recipe.source)
    try:
        revisions = mirror.between(old, new)
    except JobFailed:
        mirror.tip(recipe.source.ref)  # raises if the source is only out of reach, and can be asked again
        return []
    names = [old, *(revision.commit for revision in revisions[1:-1]), new]
    children = [True, *(later.parent == earlier.commit for earlier, later in pairwise(revisions))]
    return [
        Commit(n, r.commit, r.subject, child, r.merged)
        for n, r, child in zip(names, revisions, children, strict=True)
    ]
