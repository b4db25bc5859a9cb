"""Commands from a user's config, in any language."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from gpubench_ops.errors import BadEnvironment
from gpubench_ops.llama.logs.failures import classify_any_program
from gpubench_ops.records import Record, Status
from gpubench_ops.runner.bench import Bench, memory_metric
from gpubench_ops.runner.measured_process import MeasuredProcess


def _line_or_words(command: object) -> object:
    is_words = isinstance(command, list | tuple) and all(isinstance(word, str) for word in command)
    if not (isinstance(command, str) or is_words):
        raise ValueError(
            "should be a line for `sh`, or a list of arguments; quote one that starts with a bracket"
        )
    return command


# Text runs in a shell. A list is a program and its arguments.
UserCommand = Annotated[str | tuple[str, ...], BeforeValidator(_line_or_words)]

_OUT_OF_MEMORY = re.compile(
    r"(?:CUDA|HIP|ROCm)(?: error:)? out of memory|OutOfMemoryError|RESOURCE_EXHAUSTED|ResourceExhaustedError"
    r"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory|CU(?:BLAS|DNN)_STATUS_ALLOC_FAILED"
    r"|DefaultCPUAllocator: (?:can't allocate|not enough) memory"
)
_OUT_OF_MEMORY_IF_FAILED = re.compile(r"(?i:out of memory)|\bMemoryError\b|Cannot allocate memory")


class UserProject(Record):
    """Where a workload's commands run: in a `folder`, or in one commit of a `source` once `build` has run there."""

    environments: tuple[str, ...] = ("*",)
    folder: Path | None = None
    source: str | None = None
    build: UserCommand | None = None
    setup: UserCommand | None = None

    @model_validator(mode="after")
    def _one_place(self) -> Self:
        if self.build and not self.source:
            raise ValueError("`build` needs a `source` to build from; `setup` runs in a `folder`")
        if self.folder and self.source:
            raise ValueError("give a folder or a source, not both: a source is checked out as the folder")
        return self

    def folder_in(self, bench: Bench) -> Path | None:
        return bench.project_folder or self.folder


def classify_command(text: str, exit_code: int | None) -> tuple[Status, str | None]:
    """Classifies a user's command. Running out of memory counts even with exit code 0.

    Training scripts often catch that error and go on.
    """
    for line in reversed(text.splitlines()):
        if _OUT_OF_MEMORY.search(line) or (exit_code and _OUT_OF_MEMORY_IF_FAILED.search(line)):
            return Status.OUT_OF_MEMORY, line.strip()[:300]
    return classify_any_program(text, exit_code)


def mentions(command: UserCommand, placeholder: str) -> bool:
    return any(f"{{{placeholder}}}" in word for word in ([command] if isinstance(command, str) else command))


def argv_of(command: UserCommand, values: Mapping[str, object]) -> list[str]:
    """Returns a command's argv with these `{name}` placeholders filled in. Other braces stay as they are."""

    def filled(text: str, quoted: bool) -> str:
        for name, value in values.items():
            text = text.replace(f"{{{name}}}", shlex.quote(str(value)) if quoted else str(value))
        return text

    if isinstance(command, str):
        return ["sh", "-c", filled(command, quoted=True)]
    return [filled(word, quoted=False) for word in command]


def set_up(bench: Bench, project: UserProject) -> None:
    if project.setup:
        done = bench.run(
            argv_of(project.setup, {}), label="set-up", cwd=project.folder_in(bench), sampled=False
        )
        if not done.ok:
            raise BadEnvironment(f"the set-up step failed: {done.reason}")


def run_command(
    bench: Bench, argv: list[str], label: str, folder: Path | None, observe_s: float | None = None
) -> MeasuredProcess:
    """Runs a user's command, and reads its peak memory. With `observe_s`, stopping it then is a success."""
    done = bench.run(argv, label=label, cwd=folder, stop_after_s=observe_s, classifier=classify_command)
    if not done.ok:
        return MeasuredProcess(done.index, done.run.status, done.reason)
    peak = bench.memory(memory_metric(bench.job.environment).at(label), [done.index])
    return MeasuredProcess(done.index, Status.OK, peak.reason or "", peak.value)
