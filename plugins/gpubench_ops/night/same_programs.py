"""Tells which builds cannot differ, since their programs are the same but for the build stamp.

Where that cannot be shown, two builds count as different and are measured.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.supervisor import Supervisor, supervise
from gpubench_ops.llama import kept
from gpubench_ops.llama.build.built_programs import built_id
from gpubench_ops.llama.identity import build_name
from gpubench_ops.llama.install import LlamaInstall
from gpubench_ops.llama.kept.copies import find_copy
from gpubench_ops.llama.linkage import all_libraries
from gpubench_ops.llama.programs import Programs
from gpubench_ops.records import Job
from gpubench_ops.records.commits import short
from gpubench_ops.runner.registry import all_suites

log = logging.getLogger(__name__)


@contextmanager
def _installed(job: Job) -> Iterator[tuple[Supervisor, LlamaInstall]]:
    with supervise(job.environment.place, None, whole_host=False) as supervisor:
        yield (
            supervisor,
            LlamaInstall(supervisor, job.environment, None, circumstances=None, programs=_run_by(job)),
        )


def _run_by(job: Job) -> tuple[str, ...]:
    return all_suites()[job.suite].needs.programs


def _kept_id(job: Job, build: str) -> str | None:
    copy = find_copy(job.environment, build)
    libraries = copy and copy.contents().kept_for
    programs = Programs.read(copy.files, copy.build, libraries) if copy and libraries else None
    return programs.id_for(_run_by(job)) if programs else None


def _folder_id(job: Job) -> str | None:
    """A library outside the folder must be the very same file on both sides."""
    if job.environment.place.kind != "host" or job.environment.place.prefix or not job.environment.bin_dir:
        return None
    folder = Path(job.environment.bin_dir).resolve()
    with suppress(JobFailed), _installed(job) as (_, install):
        linked = install.linkage.values()
        found = {name: file and Path(file.path).resolve() for name, file in all_libraries(linked).items()}
        if found and all(Path(one.program.path).parent == folder for one in linked):
            outside = {
                name: path for name, path in found.items() if not (path and path.is_relative_to(folder))
            }
            programs = Programs.read(folder, install.commit(), outside)
            return programs.id_for(_run_by(job)) if programs else None
    return None


def _id_of(job: Job) -> str | None:
    if job.revision:
        return built_id(job.environment, job.revision.commit, _run_by(job))
    return None if job.source_error or job.kept else _folder_id(job)


def are_one_side(old: Job, new: Job) -> bool:
    """Tells whether two jobs, whose commits are built already, run the same programs in the same way."""
    ways = (
        (job.environment.replace(bin_dir=None, build=False), job.gpu, job.model, job.flags, job.settings)
        for job in (old, new)
    )
    if not _run_by(new) or next(ways) != next(ways):
        return False
    return (own := _id_of(old)) is not None and own == _id_of(new)


def build_run_by(job: Job) -> str | None:
    """Names the build of a side that is not run."""
    if job.revision:
        return job.revision.commit
    with _installed(job) as (_, install):
        return build_name(install)


def _is_as_at(job: Job, earlier: str) -> bool:
    if job.revision:
        own, before = _id_of(job), built_id(job.environment, earlier, _run_by(job))
        return own is not None and own == before
    if before := _kept_id(job, earlier):
        # The copy that the night would keep anyway can be read from outside a container.
        with suppress(JobFailed), _installed(job) as (supervisor, install):
            if build := build_name(install):
                kept.keep(supervisor, install, build)
                return before == _kept_id(job, build)
    return False


def without_control(job: Job) -> Job:
    """Returns a job that runs its own build as often as it would have beside a control."""
    return job.replace(control=None, repeats=max(job.repeats // 2, 1))


def with_control_if_changed(job: Job) -> Job:
    """Returns a night's job without its control, if its programs are those of its last night."""
    earlier = job.control and job.control.unless_as_at
    if not (earlier and _is_as_at(job, earlier)):
        return job
    log.info("  the programs are the same as at %s, so no control runs", short(earlier))
    return without_control(job)
