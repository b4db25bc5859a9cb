"""Builds llama.cpp with CMake, inside the environment or in its `build_in` container."""

import logging
import os
import re
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.errors import JobFailed
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.host.machine import cpu_name
from gpubench_ops.host.supervisor import Command, Finished, Supervisor, supervise
from gpubench_ops.llama import build_cache
from gpubench_ops.llama.build_cache import Build
from gpubench_ops.llama.source import check_out
from gpubench_ops.records import Backend, Environment, Place, Recipe, Revision, Run, Status, content_id

log = logging.getLogger(__name__)

_BACKEND_OPTIONS: dict[Backend, dict[str, str]] = {
    "cpu": {},
    "vulkan": {"GGML_VULKAN": "ON"},
    "cuda": {"GGML_CUDA": "ON"},
    "hip": {"GGML_HIP": "ON"},
}
_FIXED_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",  # the programs find their libraries wherever they are copied
    # Nothing that is not measured, and nothing that downloads.
    **{f"LLAMA_BUILD_{part}": "OFF" for part in ("TESTS", "EXAMPLES", "SERVER", "APP", "UI")},
    **{f"LLAMA_{part}": "OFF" for part in ("USE_PREBUILT_UI", "OPENSSL", "CURL")},
}
_BACKEND_COMPILERS: dict[Backend, str] = {"cpu": "", "vulkan": "glslc", "cuda": "nvcc", "hip": "hipconfig"}
# CUDA and ROCm install off the PATH.
_EXTEND_PATH = 'PATH="$PATH:/usr/local/cuda/bin:${ROCM_PATH:-/opt/rocm}/bin"'
_TOOLCHAIN = f"""{_EXTEND_PATH}
for tool in "${{CXX:-c++}}" "$@"; do
  command -v "$tool" >/dev/null && echo "tool $tool: $("$tool" --version 2>&1 | grep -m1 '[0-9]\\.[0-9]')"
done
for tool in cmake ninja ccache; do command -v $tool >/dev/null && echo "has $tool"; done; true"""
_CMAKE = f"""{_EXTEND_PATH}
if command -v hipconfig >/dev/null; then
  export HIPCXX="${{HIPCXX:-$(hipconfig -l)/clang}}" HIP_PATH="${{HIP_PATH:-$(hipconfig -R)}}"
fi
exec cmake "$@"
"""
_RETRY_FAILED_AFTER_S = 12 * 3600
_PROGRESS_EVERY_S = 15


@dataclass(frozen=True)
class Toolchain:
    description: str
    helpers: frozenset[str]  # they change how fast a build goes, not what it gives


class _Progress:
    def __init__(self) -> None:
        self._shown_at = time.monotonic()

    def __call__(self, chunk: bytes) -> None:
        steps = re.findall(rb"^\[ *(\d+/\d+|\d+%)\]", chunk, re.MULTILINE)
        if steps and time.monotonic() - self._shown_at > _PROGRESS_EVERY_S:
            self._shown_at = time.monotonic()
            log.info("  compiling: %s", steps[-1].decode())


def _judge(text: str, exit_code: int | None) -> tuple[Status, str | None]:
    if exit_code == 0:
        return Status.OK, None
    error = re.search(r"^.*(?:\berror\b.*|CMake Error.*\n.*|not found)$", text, re.MULTILINE)
    return Status.BUILD_FAILED, " ".join(error[0].split())[:400] if error else f"exit code {exit_code}"


def build_place(environment: Environment, recipe: Recipe) -> Place:
    place = recipe.build_in or environment.place
    if place.kind != "host" or "PATH" in place.variables:
        return place
    # CMake and Ninja are installed beside this Python.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    return place.model_copy(update={"variables": {**place.variables, "PATH": path}})


def find_toolchain(supervisor: Supervisor, backend: Backend, recipe: Recipe) -> Toolchain:
    image = supervisor.launcher.prepare()
    chosen = [value for name, value in sorted(recipe.cmake.items()) if name.endswith("_COMPILER")]
    argv = ["sh", "-c", _TOOLCHAIN, "sh", *_BACKEND_COMPILERS[backend].split(), *chosen]
    asked = supervisor.run(Command(argv, "toolchain", timeout_s=120, sampled=False))
    asked.raise_if_interrupted()
    if not asked.ok:
        raise JobFailed(Status.ENVIRONMENT_ERROR, asked.reason)
    tools = re.findall(r"^tool \S+ (.*)", asked.stdout, re.MULTILINE)
    helpers = frozenset(re.findall(r"^has (\w+)", asked.stdout, re.MULTILINE))
    return Toolchain("; ".join([*tools, *([f"image {image[:19]}"] if image else [])]), helpers)


class Builder:
    """Gives the build of a revision for an environment, from the cache if it is there."""

    def __init__(
        self,
        environment: Environment,
        revision: Revision,
        log_folder: Path,
        *,
        check_in: Callable[[], None] = lambda: None,
    ) -> None:
        self._check_in = check_in
        self.runs: list[Run] = []
        self._backend = environment.backend
        self._recipe = environment.recipe or Recipe(source=revision.source)
        self._place = build_place(environment, self._recipe)
        self._options = {**_BACKEND_OPTIONS[environment.backend], **self._recipe.cmake}
        self._revision = revision
        self._log_folder = log_folder

    def ensure(self, *, retry: bool = False) -> Build:
        """A build that just failed fails again at once, with its log, unless `retry` is set."""
        with supervise(self._place, None, whole_host=False, check_in=self._check_in) as supervisor:
            toolchain = find_toolchain(supervisor, self._backend, self._recipe)
        flags = {name: value for name, value in self._place.variables.items() if name.endswith("FLAGS")}
        # llama.cpp compiles for the very CPU that builds it.
        setup = content_id(self._options, _FIXED_OPTIONS, flags, toolchain.description, cpu_name())
        key = content_id(self._revision.commit, setup)
        if build := build_cache.find(key):
            return build
        failure = state_folder("builds", "failed") / key
        with supervise(self._place, None, whole_host=True, check_in=self._check_in) as supervisor:
            if build := build_cache.find(key):
                return build
            if (
                not retry
                and failure.exists()
                and time.time() - failure.stat().st_mtime < _RETRY_FAILED_AFTER_S
            ):
                self._fail_as_before(failure)
            work = state_folder(
                "builds", "work", content_id(setup, self._place.kind, sorted(toolchain.helpers))
            )
            try:
                build = build_cache.store(key, self._compile(supervisor, toolchain, work, failure))
            finally:
                build_cache.trim(keep=(work, build_cache.entry_folder(key)))
            failure.unlink(missing_ok=True)
            return build

    def _fail_as_before(self, failure: Path) -> None:
        status, reason = _judge(failure.read_text(errors="replace"), 1)
        shutil.copy(failure, self._log_folder / "build.log")
        self.runs.append(Run(label="build", status=status, detail=reason, log="build.log"))
        raise JobFailed(status, str(reason))

    def _compile(self, supervisor: Supervisor, toolchain: Toolchain, work: Path, failure: Path) -> Build:
        log.info("Building llama.cpp %s for %s", self._revision.commit[:17], self._backend)
        started = time.monotonic()
        source, output = work / "source", work / "build"
        work.touch()
        check_out(self._revision, source)
        # A program that this commit does not build must not be left over from another.
        shutil.rmtree(output / "bin", ignore_errors=True)
        options = {**_FIXED_OPTIONS, **self._options}
        generator = ["-G", "Ninja"] if "ninja" in toolchain.helpers else []
        completion = "llama-completion" if (source / "tools/completion").is_dir() else "llama-cli"
        jobs = str(self._recipe.jobs or len(os.sched_getaffinity(0)))
        steps: dict[str, Sequence[str | Path]] = {
            "configure": [
                "-S",
                source,
                "-B",
                output,
                *generator,
                *(f"-D{k}={v}" for k, v in options.items()),
            ],
            "compile": ["--build", output, "--parallel", jobs, "--target", "llama-bench", completion],
        }
        for label, arguments in steps.items():
            finished = self._cmake(supervisor, label, arguments, work)
            self.runs.append(finished.run)
            finished.raise_if_interrupted()
            if not finished.ok:
                if label == "configure":  # CMake would remember what it did not find
                    (output / "CMakeCache.txt").unlink(missing_ok=True)
                write_atomically(failure, f"{finished.text}\nerror: {finished.reason}\n")
                raise JobFailed(Status.BUILD_FAILED, finished.reason)
        return Build(
            commit=self._revision.commit,
            options=" ".join(f"{name}={value}" for name, value in sorted(self._options.items())) or "default",
            toolchain=toolchain.description,
            bin_dir=output / "bin",
            build_s=time.monotonic() - started,
        )

    def _cmake(
        self, supervisor: Supervisor, label: str, arguments: Sequence[str | Path], work: Path
    ) -> Finished:
        ccache = state_folder("builds", "ccache")  # llama.cpp's CMake uses ccache wherever it finds it
        variables = {
            "CCACHE_DIR": supervisor.launcher.inside(ccache),
            "CCACHE_MAXSIZE": f"{max(1, int(build_cache.limit_bytes() * build_cache.CCACHE_SHARE / 2**20))}Mi",
            # Otherwise the programs would report the commit of whatever repository holds the state folder.
            "GIT_CEILING_DIRECTORIES": supervisor.launcher.inside(work),
        }
        command = Command(
            ["sh", "-c", _CMAKE, "cmake", *arguments],
            label,
            timeout_s=self._recipe.timeout_s,
            variables=variables,
            mounts=[work, ccache],
            log_path=self._log_folder / f"{label}.log",
            judge=_judge,
            on_output=_Progress(),
            sampled=False,
        )
        return supervisor.run(command)
