"""Remembers what each commit has built, so that two can be told to be the same without reading either again."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.llama.build.cache import Build
from gpubench_ops.llama.programs import Programs
from gpubench_ops.records import Environment, content_id


def _note_of(environment: Environment, commit: str) -> Path:
    return state_folder("cache", "programs") / content_id(environment.label, environment.project, commit)


def forget_build(environment: Environment, commit: str) -> None:
    """For a commit that is about to be built again: with today's tools it may fail."""
    _note_of(environment, commit).unlink(missing_ok=True)


def note_build(environment: Environment, build: Build) -> None:
    if environment.project:  # its command may read any file of its tree
        return
    if programs := Programs.read(build.bin_dir, build.commit, (build.options, build.toolchain)):
        write_atomically(_note_of(environment, build.commit), programs.model_dump_json())


def built_id(environment: Environment, commit: str, programs: Collection[str]) -> str | None:
    """Returns what is equal for two commits that built the same programs. It builds nothing."""
    with suppress(OSError, ValidationError):
        return Programs.model_validate_json(_note_of(environment, commit).read_bytes()).id_for(programs)
    return None
