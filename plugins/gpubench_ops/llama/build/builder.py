"""Builds llama.cpp with CMake, inside the environment or in its `build_in` container."""

import hashlib
import logging
import re
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from gpubench_ops.errors import BuildFailed
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.host.machine import compile_jobs, cpu_name
from gpubench_ops.host.supervisor import Command, Finished, Supervisor, supervise
from gpubench_ops.llama.build import cache as build_cache
from gpubench_ops.llama.build.cache import Build
from gpubench_ops.llama.build.source import check_out
from gpubench_ops.llama.build.toolchain import EXTEND_PATH, Toolchain, build_place, find_toolchain
from gpubench_ops.records import Backend, Environment, Recipe, Revision, Run, Status, content_id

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
_CMAKE = f"""{EXTEND_PATH}
if command -v hipconfig >/dev/null; then
  export HIPCXX="${{HIPCXX:-$(hipconfig -l)/clang}}" HIP_PATH="${{HIP_PATH:-$(hipconfig -R)}}"
fi
exec cmake "$@"
"""
# The most telling first. CMake also says "not found" of much that it does not need.
_CAUSES = (
    r"^CMake Error.*(?:\n+  .*)*",
    r"^.*(?:No space left on device|Killed signal|undefined reference to).*",
    r"^.*\b(?:error(?: #\S+)?|nvcc fatal) *: .*",
    r"^.*(?:\*\*\*|: not found).*",
)
_PROGRESS_EVERY_S = 15


class _Progress:
    def __init__(self) -> None:
        self._shown_at = time.monotonic()

    def __call__(self, chunk: bytes) -> None:
        steps = re.findall(rb"^\[ *(\d+/\d+|\d+%)\]", chunk, re.MULTILINE)
        if steps and time.monotonic() - self._shown_at > _PROGRESS_EVERY_S:
            self._shown_at = time.monotonic()
            log.info("  compiling: %s", steps[-1].decode())


def _classify(text: str, exit_code: int | None) -> tuple[Status, str | None]:
    if exit_code == 0:
        return Status.OK, None
    cause = next((found for pattern in _CAUSES if (found := re.search(pattern, text, re.MULTILINE))), None)
    return Status.BUILD_FAILED, " ".join(cause[0].split())[:400] if cause else f"exit code {exit_code}"


def _hardware(backend: Backend) -> list[str]:
    """Returns the CPU, and for CUDA and HIP the GPUs, since llama.cpp compiles for the hardware that it finds."""
    if backend not in ("cuda", "hip"):
        return [cpu_name()]
    # GPUs are remembered, so that one that has dropped out starts no build without it.
    seen = state_folder("builds") / "gpus"
    before = set(seen.read_text().splitlines()) if seen.exists() else set()
    if (names := before | {gpu.identity.name for gpu in find_gpus()}) != before:
        write_atomically(seen, "\n".join(sorted(names)))
    return [cpu_name(), *sorted(names)]


def _cmake_files_digest(source: Path) -> str:
    files = sorted([*source.rglob("CMakeLists.txt"), *source.rglob("*.cmake")])
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files if file.is_file())).hexdigest()


def _targets(source: Path) -> list[str]:
    return ["llama-bench", "llama-completion" if (source / "tools/completion").is_dir() else "llama-cli"]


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
        """Returns the build, and compiles it if it is not cached.

        A build that just failed fails again at once, with its log, unless `retry` is set.
        """
        with supervise(self._place, None, whole_host=False, check_in=self._check_in) as supervisor:
            toolchain = find_toolchain(supervisor, self._backend, self._recipe)
        flags = {name: value for name, value in self._place.variables.items() if name.endswith("FLAGS")}
        compilers = [toolchain.description, toolchain.settings, flags]
        setup = content_id(self._options, _FIXED_OPTIONS, compilers, _hardware(self._backend))
        key = content_id(self._revision.commit, setup)
        if build := build_cache.find(key):
            return build
        with supervise(self._place, None, whole_host=True, check_in=self._check_in) as supervisor:
            if build := build_cache.find(key):
                return build
            if not retry and (failure := build_cache.recent_failure(key)):
                self._fail_as_before(*failure)
            supervisor.launcher.prepare()
            # CMake refuses a folder that it made under another path or generator.
            path_inside = supervisor.launcher.inside(state_folder("builds"))
            work = state_folder("builds", "work", content_id(setup, path_inside, sorted(toolchain.helpers)))
            try:
                return build_cache.store(key, self._compile(supervisor, toolchain, work, key))
            finally:
                build_cache.trim(keep=(work, build_cache.entry_folder(key)))

    def _fail_as_before(self, reason: str, text: str) -> None:
        write_atomically(self._log_folder / "build.log", text)
        self.runs.append(Run(label="build", status=Status.BUILD_FAILED, detail=reason, log="build.log"))
        raise BuildFailed(reason)

    def _compile(self, supervisor: Supervisor, toolchain: Toolchain, work: Path, key: str) -> Build:
        log.info("Building llama.cpp %s for %s", self._revision.commit[:17], self._backend)
        started = time.monotonic()
        source, output, configured = work / "source", work / "build", work / "configured"
        work.touch()
        self._log_folder.mkdir(parents=True, exist_ok=True)
        check_out(self._revision, source)
        # A program that this commit does not build must not be left over from another.
        shutil.rmtree(output / "bin", ignore_errors=True)
        # CMake remembers its defaults and what it did not find, which would hide a commit that changes one.
        digest = _cmake_files_digest(source)
        if not configured.exists() or configured.read_text() != digest:
            (output / "CMakeCache.txt").unlink(missing_ok=True)
        configured.unlink(missing_ok=True)
        # llama.cpp would find a ccache that is off the PATH, and then fail to start it.
        ccache = {"GGML_CCACHE": "ON" if "ccache" in toolchain.helpers else "OFF"}
        options = [f"-D{name}={value}" for name, value in (_FIXED_OPTIONS | ccache | self._options).items()]
        generator = "Ninja" if "ninja" in toolchain.helpers else "Unix Makefiles"
        self._step(
            supervisor, "configure", ["-S", source, "-B", output, "-G", generator, *options], work, key
        )
        configured.write_text(digest)
        jobs = ["--parallel", str(self._recipe.jobs or compile_jobs())]
        self._step(
            supervisor, "compile", ["--build", output, *jobs, "--target", *_targets(source)], work, key
        )
        if absent := [name for name in _targets(source) if not (output / "bin" / name).exists()]:
            raise BuildFailed(f"the build left no {' or '.join(absent)} in its bin folder")
        return Build(
            commit=self._revision.commit,
            options=" ".join(f"{name}={value}" for name, value in sorted(self._options.items())) or "default",
            toolchain="; ".join([toolchain.description, *(s for s in toolchain.settings if "FLAGS=" in s)]),
            bin_dir=output / "bin",
            build_s=time.monotonic() - started,
        )

    def _step(
        self, supervisor: Supervisor, label: str, arguments: Sequence[str | Path], work: Path, key: str
    ) -> None:
        finished = self._cmake(supervisor, label, arguments, work)
        self.runs.append(finished.run)
        finished.raise_if_interrupted()
        if not finished.ok:
            build_cache.store_failure(key, finished.reason, finished.text)
            raise BuildFailed(finished.reason)

    def _cmake(
        self, supervisor: Supervisor, label: str, arguments: Sequence[str | Path], work: Path
    ) -> Finished:
        ccache = state_folder("builds", "ccache")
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
            judge=_classify,
            on_output=_Progress(),
            sampled=False,
        )
        return supervisor.run(command)
