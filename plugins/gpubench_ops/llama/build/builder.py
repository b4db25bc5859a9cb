"""Builds llama.cpp with CMake, inside the environment or in its `build_in` container."""

import logging
import re
import shutil
import time
from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

from gpubench_ops.errors import BuildFailed
from gpubench_ops.home import state_folder, write_atomically
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.host.machine import compile_jobs, cpu_name
from gpubench_ops.host.supervisor import Command, Supervisor
from gpubench_ops.llama.backends import cmake_switches
from gpubench_ops.llama.build import cache as build_cache
from gpubench_ops.llama.build.cache import Build
from gpubench_ops.llama.build.cached_builder import CachedBuilder
from gpubench_ops.llama.build.failures import classify_build
from gpubench_ops.llama.build.layout import TreeLayout
from gpubench_ops.llama.build.source import check_out
from gpubench_ops.llama.build.toolchain import EXTEND_PATH, Toolchain, find_toolchain, with_our_tools
from gpubench_ops.llama.install import TEST_PROGRAMS
from gpubench_ops.records import Backend, Place, content_id

log = logging.getLogger(__name__)

_PROGRAMS = {"llama-bench", "llama-perplexity", "llama-server", *TEST_PROGRAMS}
_SYCL_COMPILERS = {"CMAKE_C_COMPILER": "icx", "CMAKE_CXX_COMPILER": "icpx"}
_FIXED_OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_BUILD_RPATH_USE_ORIGIN": "ON",  # the programs find their libraries wherever they are copied
    # Nothing that is not measured, and nothing that downloads.
    **{f"LLAMA_BUILD_{part}": "OFF" for part in ("TESTS", "EXAMPLES", "APP", "UI")},
    **{f"LLAMA_{part}": "OFF" for part in ("USE_PREBUILT_UI", "OPENSSL", "CURL")},
}
_CMAKE = f"""{EXTEND_PATH}
if command -v hipconfig >/dev/null; then
  export HIPCXX="${{HIPCXX:-$(hipconfig -l)/clang}}" HIP_PATH="${{HIP_PATH:-$(hipconfig -R)}}"
fi
exec cmake "$@"
"""
_PROGRESS_EVERY_S = 15


class _Progress:
    def __init__(self) -> None:
        self._shown_at = time.monotonic()

    def __call__(self, chunk: bytes) -> None:
        steps = re.findall(rb"^\[ *(\d+/\d+|\d+%)\]", chunk, re.MULTILINE)
        if steps and time.monotonic() - self._shown_at > _PROGRESS_EVERY_S:
            self._shown_at = time.monotonic()
            log.info("  compiling: %s", steps[-1].decode())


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


class Builder(CachedBuilder[Toolchain]):
    """Compiles each commit in the work folder of the one before, and copies its programs into the cache."""

    @property
    def _place(self) -> Place:
        return with_our_tools(self._recipe.build_in or self._environment.place)

    @property
    def _options(self) -> dict[str, str]:
        backend = self._environment.backend
        switch = {} if backend == "cpu" else {cmake_switches(backend)[0]: "ON"}
        return {**switch, **(_SYCL_COMPILERS if backend == "sycl" else {}), **self._recipe.cmake}

    @property
    def _programs(self) -> set[str]:
        return set(self._environment.programs) - {"llama-completion"}

    def _keys(self, setup: str) -> list[str]:
        """A build that has further programs serves too."""
        others = sorted(_PROGRAMS - self._programs)
        extras = (extra for count in range(len(others) + 1) for extra in combinations(others, count))
        return [
            content_id(self._revision.commit, setup, sorted({*self._programs, *extra})) for extra in extras
        ]

    def _find_tools(self, supervisor: Supervisor) -> tuple[Toolchain, str]:
        backend = self._environment.backend
        toolchain = find_toolchain(supervisor, backend, self._recipe)
        flags = {name: value for name, value in self._place.variables.items() if name.endswith("FLAGS")}
        compilers = [toolchain.description, toolchain.settings, flags]
        return toolchain, content_id(self._options, _FIXED_OPTIONS, compilers, _hardware(backend))

    def _build(self, supervisor: Supervisor, tools: Toolchain, setup: str, key: str) -> Build:
        # CMake refuses a folder that it made under another path or generator.
        path_inside = supervisor.launcher.inside(state_folder("builds"))
        work = state_folder("builds", "work", content_id(setup, path_inside, sorted(tools.helpers)))
        try:
            return build_cache.store(key, self._compile(supervisor, tools, work, key))
        finally:
            build_cache.trim(keep=(work, build_cache.entry_folder(key)))

    def _compile(self, supervisor: Supervisor, toolchain: Toolchain, work: Path, key: str) -> Build:
        backend = self._environment.backend
        log.info("Building llama.cpp %s for %s", self._revision.commit[:17], backend)
        started = time.monotonic()
        source, output, configured = work / "source", work / "build", work / "configured"
        work.touch()
        check_out(self._revision, source)
        layout, programs = TreeLayout(source), output / "bin"
        # A program that this commit does not build must not be left over from another.
        shutil.rmtree(programs, ignore_errors=True)
        # CMake remembers its defaults and what it did not find, which would hide a commit that changes one.
        if not configured.exists() or configured.read_text() != layout.cmake_digest:
            (output / "CMakeCache.txt").unlink(missing_ok=True)
        configured.unlink(missing_ok=True)
        # llama.cpp would find a ccache that is off the PATH, and then fail to start it.
        ccache = {"GGML_CCACHE": "ON" if "ccache" in toolchain.helpers else "OFF"}
        of_the_tree = layout.options(backend, supervisor.launcher.inside(programs))
        targets = layout.targets(self._programs)
        server = {"LLAMA_BUILD_SERVER": "ON" if "llama-server" in targets else "OFF"}
        tests = {"LLAMA_BUILD_TESTS": "ON"} if targets.keys() & TEST_PROGRAMS else {}
        chosen = _FIXED_OPTIONS | server | tests | ccache | of_the_tree | self._options
        options = [f"-D{name}={value}" for name, value in chosen.items()]
        generator = "Ninja" if "ninja" in toolchain.helpers else "Unix Makefiles"
        arguments: list[str | Path] = ["-S", source, "-B", output, "-G", generator, *options]
        self._step(supervisor, self._cmake(supervisor, "configure", arguments, work), key)
        configured.write_text(layout.cmake_digest)
        jobs = str(self._recipe.jobs or compile_jobs())
        arguments = ["--build", output, "--parallel", jobs, "--target", *targets.values()]
        self._step(supervisor, self._cmake(supervisor, "compile", arguments, work), key)
        if absent := [name for name in targets.values() if not (programs / name).exists()]:
            raise BuildFailed(f"the build left no {' or '.join(absent)} in its bin folder")
        for name, target in targets.items():
            (programs / target).rename(programs / name)
        return Build(
            commit=self._revision.commit,
            options=" ".join(f"{name}={value}" for name, value in sorted(self._options.items())) or "default",
            toolchain="; ".join([toolchain.description, *(s for s in toolchain.settings if "FLAGS=" in s)]),
            bin_dir=programs,
            build_s=time.monotonic() - started,
        )

    def _cmake(
        self, supervisor: Supervisor, label: str, arguments: Sequence[str | Path], work: Path
    ) -> Command:
        ccache = state_folder("builds", "ccache")
        variables = {
            "CCACHE_DIR": supervisor.launcher.inside(ccache),
            "CCACHE_MAXSIZE": f"{max(1, int(build_cache.limit_bytes() * build_cache.CCACHE_SHARE / 2**20))}Mi",
            # Otherwise the programs would report the commit of whatever repository holds the state folder.
            "GIT_CEILING_DIRECTORIES": supervisor.launcher.inside(work),
        }
        return Command(
            ["sh", "-c", _CMAKE, "cmake", *arguments],
            label,
            timeout_s=self._recipe.timeout_s,
            variables=variables,
            mounts=[work, ccache],
            log_path=self._log_folder / f"{label}.log",
            judge=classify_build,
            on_output=_Progress(),
            sampled=False,
        )
