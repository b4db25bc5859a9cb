"""Holds a kept copy to being that build, all of it and nothing else."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.supervisor import Command, Finished, Supervisor, by_exit_code
from gpubench_ops.llama.dialect import COMPLETION_PROGRAMS
from gpubench_ops.llama.install import Program, harmless_flag
from gpubench_ops.llama.linkage import is_own
from gpubench_ops.llama.logs.facts import parse_build
from gpubench_ops.llama.logs.loader import TRACING_VARIABLES, loaded_files, without_trace
from gpubench_ops.records import Status
from gpubench_ops.records.commits import is_commit, same_commit

_TIMEOUT_S = 120


class DoesNotStart(JobFailed):
    """Other libraries may help."""

    def __init__(self, build: str, why: str) -> None:
        super().__init__(Status.ENVIRONMENT_ERROR, f"the kept copy of {build} does not start: {why}")


def check_build(wanted: str, reported: str | None) -> None:
    """Raises JobFailed if a copy's program reported another build than the one that was kept."""
    reported = reported or "unknown"
    if not (same_commit(wanted, reported) if is_commit(wanted) else reported == "unknown"):
        raise JobFailed(Status.ENVIRONMENT_ERROR, f"the kept copy of {wanted} reports the build {reported}")


def check_backends(build: str, program: Program, text: str) -> None:
    """Raises JobFailed if the log of a copy's program shows a dynamic backend from outside the copy."""
    _own_files(build, PurePosixPath(program.path).parent, text)


def check_start(
    supervisor: Supervisor,
    folder: Path,
    build: str,
    programs: Sequence[str],
    loads: Iterable[str],
    *,
    bind: bool,
) -> list[str]:
    """Starts a copy's programs, and returns which of llama.cpp's libraries they loaded. Raises JobFailed.

    They must load all of `loads`, since ggml goes on without a backend that it cannot open. With `bind`, a symbol
    that a library has lost fails now, and not when a measurement first calls it.
    """
    inside = PurePosixPath(supervisor.launcher.inside(folder))
    stands_in = COMPLETION_PROGRAMS[1] if COMPLETION_PROGRAMS[0] in programs else None
    variables = TRACING_VARIABLES | ({"LD_BIND_NOW": "1"} if bind else {})
    loaded: set[str] = set()
    for name in (name for name in programs if name != stands_in):
        run = _traced(supervisor, [str(inside / name), harmless_flag(name)], variables, folder)
        loaded |= {file.name for file in _own_files(build, inside, run.text) if is_own(file.name)}
        if not run.ok:
            raise DoesNotStart(build, f"{name}: {run.reason}")
        if reported := parse_build(without_trace(run.text)):
            check_build(build, reported.commit)
    if lost := set(loads) - loaded:
        raise DoesNotStart(build, f"it no longer loads {min(lost)}")
    return sorted(loaded)


def _traced(
    supervisor: Supervisor, argv: Sequence[str], variables: Mapping[str, str], folder: Path
) -> Finished:
    command = Command(
        argv,
        argv[0],
        _TIMEOUT_S,
        variables=variables,
        mounts=[folder],
        judge=lambda text, exit_code: by_exit_code(without_trace(text), exit_code),
        sampled=False,
    )
    finished = supervisor.run(command)
    finished.raise_if_interrupted()
    return finished


def _own_files(build: str, folder: PurePosixPath, text: str) -> list[PurePosixPath]:
    loaded = (PurePosixPath(os.path.normpath(file)) for file in loaded_files(text))
    own = [file for file in loaded if file.name.startswith("llama-") or is_own(file.name)]
    if strays := [file for file in own if not file.is_relative_to(folder)]:
        reason = f"the kept copy of {build} loads {strays[0]}, from outside itself"
        raise JobFailed(Status.ENVIRONMENT_ERROR, reason)
    return own
