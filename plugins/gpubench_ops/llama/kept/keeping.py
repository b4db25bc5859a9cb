"""Copies an environment's own llama.cpp into the build cache, while it is still there."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.host.supervisor import Command, Supervisor
from gpubench_ops.llama.build import cache
from gpubench_ops.llama.install import LlamaInstall
from gpubench_ops.llama.kept.copies import Copy, find_copy, folder_for
from gpubench_ops.llama.kept.libraries import keep_libraries
from gpubench_ops.llama.kept.starting import Started, start
from gpubench_ops.llama.linkage import OWN_LIBRARY_GLOBS
from gpubench_ops.records import Status, new_id

log = logging.getLogger(__name__)

_TIMEOUT_S = 120
# Arguments: the target, then programs, `--`, and folders of libraries. Dynamic backends lie beside the real program.
# Links are followed, since one that leads out of the copy would lead to the next upgrade.
_COPY = f"""to=$1; shift
while [ "$1" != -- ]; do
  real=$(readlink -f "$1") && cp "$real" "$to/${{1##*/}}" || exit
  shift; set -- "$@" "${{real%/*}}"
done
shift
for near in "$@"; do
  for file in {OWN_LIBRARY_GLOBS}; do
    [ -f "$file" ] && [ ! -e "$to/${{file##*/}}" ] || continue
    real=$(readlink -f "$file") || exit
    [ -e "$to/${{real##*/}}" ] || cp "$real" "$to/${{real##*/}}" || exit
    [ -e "$to/${{file##*/}}" ] || ln -s "${{real##*/}}" "$to/${{file##*/}}" || exit
  done
done"""


def keep(supervisor: Supervisor, install: LlamaInstall, build: str) -> None:
    """Copies an environment's own llama.cpp and the libraries that it loads, unless they are kept already.

    A failure is only a warning, and is not tried again the same night.
    """
    if not re.fullmatch(r"[\w-]+", build):
        return
    label, copy, started = install.environment.label, find_copy(install.environment, build), None
    folder = copy.folder if copy else folder_for(install.environment, build)
    if not (copy and set(install.programs) <= set(copy.programs())) and not cache.recent_failure(folder.name):
        with _or_warn(folder.name, f"No copy of {build} was kept for {label}, so it cannot be a control"):
            copy, started = Copy(folder), _copy(supervisor, install, folder)
            cache.trim(host_held=False)
    if copy is None:
        return
    failure = f"{folder.name}.libraries"
    with _or_warn(
        failure, f"The libraries of {build} were not kept for {label}, so an upgrade may stop its copy"
    ):
        os.utime(folder)  # tonight's build is tomorrow's control
        libraries = install.libraries(list(install.programs))
        if libraries != copy.contents().kept_for and not cache.recent_failure(failure):
            started = started or start(supervisor, copy, install)
            if started.is_on_todays:  # a rebuild of the same commit may link others than the copy
                keep_libraries(supervisor, copy, started.linkage)
            copy.note(kept_for=libraries)
            cache.trim(host_held=False)


@contextmanager
def _or_warn(name: str, warning: str) -> Iterator[None]:
    try:
        try:
            yield
        except JobFailed as failure:
            if failure.status not in (Status.CANCELLED, Status.DEFERRED):
                cache.store_failure(name, failure.reason, "")
            raise
    except (JobFailed, InputError, OSError) as error:
        log.warning("%s: %s", warning, error)


def _copy(supervisor: Supervisor, install: LlamaInstall, folder: Path) -> Started:
    """The copy gets its name only once it has started."""
    paths = [PurePosixPath(program.path) for program in install.programs.values()]
    if not paths:
        raise JobFailed(Status.ENVIRONMENT_ERROR, "its programs are gone")
    own = [PurePosixPath(file.path).parent for one in install.linkage.values() for file in one.own_libraries]
    # Only glibc's loader lists libraries.
    folders = dict.fromkeys(own or [path.parent.parent / "lib" for path in paths])
    draft = Copy(folder.with_name(f"{folder.name}.{new_id()}"))
    try:
        draft.files.mkdir(parents=True)
        words = [*map(str, paths), "--", *map(str, folders)]
        copied = supervisor.run(
            Command(["sh", "-c", _COPY, "sh", draft.files, *words], "keep", _TIMEOUT_S, sampled=False)
        )
        if not copied.ok:
            raise JobFailed(copied.run.status, copied.reason)
        started = start(supervisor, draft, install)
        shutil.rmtree(draft.starts)
        cache.flush(draft.files)
        shutil.rmtree(folder, ignore_errors=True)
        draft.folder.rename(folder)
    finally:
        shutil.rmtree(draft.folder, ignore_errors=True)
    return started
