"""Copies of an environment's own llama.cpp, so that a build can still run after an upgrade has replaced it.

A copy's `bin/files` holds the programs and llama.cpp's libraries. The scripts in `bin` start those programs with
those libraries. All other libraries, the driver's too, come from the environment as it is now.
"""

import logging
import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.home import home, state_folder, write_atomically
from gpubench_ops.host.supervisor import Command, Finished, Supervisor, by_exit_code
from gpubench_ops.llama.build import cache
from gpubench_ops.llama.dialect import COMPLETION_PROGRAMS
from gpubench_ops.llama.install import LlamaInstall, Program
from gpubench_ops.llama.logs.facts import parse_build
from gpubench_ops.llama.logs.loader import TRACING_VARIABLES, loaded_files, without_trace
from gpubench_ops.records import Environment, Status, content_id, new_id
from gpubench_ops.records.commits import same_commit

log = logging.getLogger(__name__)

_TIMEOUT_S = 120
_FILES = "files"
_OWN_LIBRARIES = ("libllama", "libggml", "libmtmd")
# Arguments: the target, then programs, `--`, and folders of libraries. Dynamic backends lie beside the real program.
# Links are followed, since one that leads out of the copy would lead to the next upgrade.
_COPY = """to=$1; shift
while [ "$1" != -- ]; do
  real=$(readlink -f "$1") && cp "$real" "$to/${1##*/}" || exit
  shift; set -- "$@" "${real%/*}"
done
shift
for folder in "$@"; do
  for file in "$folder"/libllama*.so* "$folder"/libggml*.so* "$folder"/libmtmd*.so*; do
    [ -f "$file" ] && [ ! -e "$to/${file##*/}" ] || continue
    real=$(readlink -f "$file") || exit
    [ -e "$to/${real##*/}" ] || cp "$real" "$to/${real##*/}" || exit
    [ -e "$to/${file##*/}" ] || ln -s "${real##*/}" "$to/${file##*/}" || exit
  done
done"""


class _Leak(JobFailed):
    """A copy ran with some of llama.cpp's files from outside itself."""

    def __init__(self, build: str, files: Sequence[PurePosixPath]) -> None:
        super().__init__(
            Status.ENVIRONMENT_ERROR, f"the kept copy of {build} loads {files[0]}, from outside itself"
        )
        self.files = files


def _key(environment: Environment) -> str:
    """Leaves out the place and `bin_dir`, since an upgrade may well change them."""
    return content_id(environment.label, environment.backend)


def _find(environment: Environment, build: str) -> Path | None:
    entries = home().glob(f"builds/kept/*.{_key(environment)}")
    whole = (entry for entry in entries if (entry / "bin" / _FILES).is_dir())
    return next((entry for entry in whole if same_commit(entry.name.partition(".")[0], build)), None)


def has_copy(environment: Environment, build: str) -> bool:
    """Tells whether a copy of this build is on disk. It starts nothing, so the copy may yet fail to run."""
    return _find(environment, build) is not None


def checked_copy(supervisor: Supervisor, environment: Environment, build: str) -> Path:
    """Returns the folder of a copy's programs. Raises JobFailed unless they start, and are that build alone."""
    entry = _find(environment, build)
    if entry is None:
        raise JobFailed(Status.ENVIRONMENT_ERROR, f"{environment.label} has no kept copy of {build}")
    os.utime(entry)  # the least recently used goes first
    _check(supervisor, entry / "bin", build)
    return entry / "bin"


def check_build(wanted: str, reported: str | None) -> None:
    """Raises JobFailed if a copy's program reported another build than the one that was kept."""
    if not (reported and same_commit(wanted, reported)):
        reason = f"the kept copy of {wanted} reports the build {reported or 'unknown'}"
        raise JobFailed(Status.ENVIRONMENT_ERROR, reason)


def check_backends(build: str, program: Program, text: str) -> None:
    """Raises JobFailed if the log of a copy's program shows a dynamic backend from outside the copy."""
    _check_loaded(build, PurePosixPath(program.path).parent, text)


def keep(supervisor: Supervisor, environment: Environment, build: str, programs: Sequence[str]) -> None:
    """Copies the environment's llama.cpp, with any further `programs`, unless they are kept already.

    A failure is only a warning, and is not tried again the same night.
    """
    name = f"{build}.{_key(environment)}"
    copy = _find(environment, build)
    is_kept = copy and all((copy / "bin" / program).exists() for program in programs)
    if not re.fullmatch(r"[\w-]+", build) or is_kept or cache.recent_failure(name):
        return
    draft = home() / "builds" / "kept" / f"{name}.{new_id()}"
    try:
        try:
            _copy(supervisor, environment, draft / "bin", build, programs)
        except JobFailed as failure:
            if failure.status not in (Status.CANCELLED, Status.DEFERRED):
                cache.store_failure(name, failure.reason, "")
            raise
        entry = copy or state_folder("builds", "kept") / name
        shutil.rmtree(entry, ignore_errors=True)
        cache.flush(draft / "bin" / _FILES)
        draft.rename(entry)
        cache.trim(host_held=False)
    except (JobFailed, InputError, OSError) as error:
        log.warning(
            "No copy of %s was kept for %s, so it cannot be a control: %s", build, environment.label, error
        )
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _copy(
    supervisor: Supervisor, environment: Environment, target: Path, build: str, programs: Sequence[str]
) -> None:
    install = LlamaInstall(supervisor, environment, None, circumstances=None, programs=programs)
    paths = {name: PurePosixPath(program.path) for name, program in install.programs.items()}
    if not paths:
        raise JobFailed(Status.ENVIRONMENT_ERROR, "its programs are gone")
    traces = (_traced(supervisor, str(paths[name]), flag) for name, flag in _questions(paths).items())
    loaded = [PurePosixPath(os.path.normpath(file)) for run in traces for file in loaded_files(run.text)]
    own = [file.parent for file in loaded if file.name.startswith(_OWN_LIBRARIES)]
    # Only glibc's loader leaves a trace.
    folders = dict.fromkeys(own or [path.parent.parent / "lib" for path in paths.values()])
    (target / _FILES).mkdir(parents=True)
    words = [*map(str, paths.values()), "--", *map(str, folders)]
    copied = supervisor.run(
        Command(["sh", "-c", _COPY, "sh", target / _FILES, *words], "keep", _TIMEOUT_S, sampled=False)
    )
    if not copied.ok:
        raise JobFailed(copied.run.status, copied.reason)
    bundled = _bundled_folders(loaded, [*own, *(path.parent for path in paths.values())])
    _write_scripts(target, paths, bundled, preloaded=())
    try:
        _check(supervisor, target, build)
    except (
        _Leak
    ) as leak:  # an RPATH comes before LD_LIBRARY_PATH, but not before a library that is loaded already
        libraries = [file.name for file in leak.files if file.name.startswith(_OWN_LIBRARIES)]
        _write_scripts(target, paths, bundled, preloaded=libraries)
        _check(supervisor, target, build)


def _bundled_folders(loaded: Sequence[PurePosixPath], installed: Sequence[PurePosixPath]) -> list[str]:
    """Returns the folders of other libraries that came with llama.cpp, which a copy no longer finds beside it."""
    prefixes = {folder.parent for folder in installed if not folder.parent.is_relative_to("/usr/lib")}
    prefixes -= set(map(PurePosixPath, ("/", "/usr", "/lib")))
    others = (file for file in loaded if ".so" in file.name and not file.name.startswith(_OWN_LIBRARIES))
    return list(dict.fromkeys(str(file.parent) for file in others if any(map(file.is_relative_to, prefixes))))


def _write_scripts(
    target: Path, names: Iterable[str], bundled: Sequence[str], preloaded: Sequence[str]
) -> None:
    search_last = shlex.quote("".join(f":{folder}" for folder in bundled))
    lines = [
        "#!/bin/sh",
        f'files="${{0%/*}}/{_FILES}"',
        f'export LD_LIBRARY_PATH="$files${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"{search_last}',
        *(
            f'export LD_PRELOAD="${{LD_PRELOAD:+$LD_PRELOAD:}}$files/"{shlex.quote(name)}'
            for name in preloaded
        ),
    ]
    for name in names:
        script = "\n".join([*lines, f'exec "$files/"{shlex.quote(name)} "$@"\n'])
        write_atomically(target / name, script, mode=0o777)


def _questions(names: Iterable[str]) -> Mapping[str, str]:
    """Returns the programs to try, each with a flag that loads no model. llama-bench cannot tell its version."""
    flags = {name: "--help" if name == "llama-bench" else "--version" for name in names}
    if COMPLETION_PROGRAMS[0] in flags:
        flags.pop(COMPLETION_PROGRAMS[1], None)  # it only stands in
    return flags


def _traced(supervisor: Supervisor, program: str, flag: str, mounts: Sequence[Path] = ()) -> Finished:
    command = Command(
        [program, flag],
        program,
        _TIMEOUT_S,
        variables=TRACING_VARIABLES,
        mounts=mounts,
        judge=lambda text, exit_code: by_exit_code(without_trace(text), exit_code),
        sampled=False,
    )
    finished = supervisor.run(command)
    finished.raise_if_interrupted()
    return finished


def _check(supervisor: Supervisor, folder: Path, build: str) -> None:
    inside = PurePosixPath(supervisor.launcher.inside(folder))
    names = sorted(path.name for path in folder.iterdir() if path.is_file())
    runs = {
        name: _traced(supervisor, str(inside / name), flag, [folder])
        for name, flag in _questions(names).items()
    }
    _check_loaded(build, inside, "\n".join(run.text for run in runs.values()))
    for name, run in runs.items():
        if not run.ok:
            reason = f"the kept copy of {build} does not start: {name}: {run.reason}"
            raise JobFailed(Status.ENVIRONMENT_ERROR, reason)
        if reported := parse_build(without_trace(run.text)):
            check_build(build, reported.commit)


def _check_loaded(build: str, folder: PurePosixPath, text: str) -> None:
    own = (file for file in loaded_files(text) if file.name.startswith(("llama-", *_OWN_LIBRARIES)))
    if strays := [file for file in own if not PurePosixPath(os.path.normpath(file)).is_relative_to(folder)]:
        raise _Leak(build, strays)
