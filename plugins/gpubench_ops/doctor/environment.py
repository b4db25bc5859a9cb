"""Checks one environment from inside: that it starts, and has what its jobs need."""

import re
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from gpubench_ops.doctor.check import Check, fine, problem, warning
from gpubench_ops.errors import JobFailed
from gpubench_ops.host.gpus.device import GpuDevice
from gpubench_ops.host.supervisor import Supervisor, supervise
from gpubench_ops.llama.backends import backend_of, device_prefix
from gpubench_ops.llama.build import cache as build_cache
from gpubench_ops.llama.build.toolchain import (
    SPIRV_HEADERS,
    MissingTools,
    find_toolchain,
    lacking_for_vulkan,
    with_our_tools,
)
from gpubench_ops.llama.dialect import (
    bench_arguments,
    completion_arguments,
    perplexity_arguments,
    serving_arguments,
)
from gpubench_ops.llama.install import LlamaInstall
from gpubench_ops.llama.options import Options, UnsupportedFlag
from gpubench_ops.llama.settings import items_of
from gpubench_ops.records import Environment, Gpu, Job, Place, Recipe, Status
from gpubench_ops.runner.job_gpu import device_of
from gpubench_ops.runner.registry import all_suites, needs_of
from gpubench_ops.runner.survey import survey

_WAIT_S = 2
_DEVICE_FIXES = {
    "vulkan": "install a Vulkan driver there; a container needs --device /dev/dri and the video and render groups",
    "cuda": "use a CUDA build; a container needs --device nvidia.com/gpu=all (podman) or --gpus all (docker)",
    "hip": "use a HIP build; a container needs --device /dev/kfd --device /dev/dri and the video and render groups",
    "sycl": "use a SYCL build, with oneAPI's variables set; a container needs --device /dev/dri",
}
# Each raises UnsupportedFlag if the program's --help lacks a flag that measuring will pass.
_USUAL_ARGUMENTS = {
    "llama-bench": partial(bench_arguments, tests=["pp512"], repetitions=1, params={"flash_attn": 1}),
    "llama-completion": partial(completion_arguments, context=512),
    "llama-perplexity": partial(perplexity_arguments, params={"context": 512}, text="t", logits="l"),
    "llama-server": partial(serving_arguments, params={"context": 512, "parallel": 4}, listening=()),
}
_UNREADABLE = 'for file in "$@"; do [ -r "$file" ] || echo "unreadable: $file"; done'
_TORCH = "import torch; print('torch', torch.__version__, 'sees', torch.cuda.device_count(), 'GPU')"


@contextmanager
def _supervisor_if_free(place: Place, gpu: GpuDevice | None) -> Iterator[Supervisor]:
    """Takes the locks, so as not to disturb a measurement, but gives up if one is running."""
    give_up_at: float | None = time.monotonic() + _WAIT_S

    def give_up_if_late() -> None:
        if give_up_at and time.monotonic() > give_up_at:
            raise JobFailed(Status.DEFERRED, "not checked, since a job is running")

    with supervise(place, gpu, whole_host=False, check_in=give_up_if_late) as supervisor:
        give_up_at = None
        yield supervisor


def check_environment(environment: Environment, gpu: Gpu, jobs: Sequence[Job]) -> Iterator[Check]:
    subject, device = f"environment {environment.label}", None
    with suppress(JobFailed):  # the GPU's own check reports it
        device = device_of(gpu, environment.backend)
    programs = {program for job in jobs for program in needs_of(job).programs}
    if not (jobs or environment.python):  # it has no models yet, but is plainly meant for llama.cpp
        programs = {"llama-bench", "llama-completion"}
    try:
        with _supervisor_if_free(environment.place, device) as supervisor:
            yield from _check_start(subject, supervisor, environment)
            yield from _check_model_access(subject, supervisor, jobs)
            if programs and not environment.build:
                yield _check_llama(f"llama.cpp in {environment.label}", supervisor, environment, programs)
            yield from _check_flags(f"presets in {environment.label}", supervisor, environment, jobs)
            yield from _check_pythons(f"Python in {environment.label}", supervisor, environment, jobs)
        if environment.build and environment.recipe:
            yield from _check_toolchain(f"toolchain of {environment.label}", environment, environment.recipe)
    except JobFailed as failure:
        if failure.status is Status.DEFERRED:
            yield warning(subject, failure.reason, "run `gpubench doctor` again when it has ended")
        else:
            yield problem(subject, failure.reason, _how_to_start(environment.place))


def _how_to_start(place: Place) -> str:
    if place.image:
        return f"install {place.kind}, and run `{place.kind} pull {place.image}`: gpubench never pulls"
    if place.container:
        return f"install {place.kind} and create the container {place.container} as this user, or correct its name"
    return (
        "see that the `prefix` runs `true` without asking anything"
        if place.prefix
        else "check its `variables`"
    )


def _check_start(subject: str, supervisor: Supervisor, environment: Environment) -> Iterator[Check]:
    fields = survey(supervisor, environment)
    known = [fields.get("os"), fields.get("driver") and f"driver {fields['driver']}"]
    yield fine(subject, ", ".join(["starts", *filter(None, known)]))
    if environment.backend != "cpu" and not fields.get("driver"):
        fix = (
            "install vulkaninfo there"
            if environment.backend == "vulkan"
            else "install the GPU's driver tools there"
        )
        yield warning(subject, "its driver's version is unknown, so an alert cannot name an upgrade", fix)


def _check_model_access(subject: str, supervisor: Supervisor, jobs: Sequence[Job]) -> Iterator[Check]:
    files = list(dict.fromkeys(Path(str(job.model.path)) for job in jobs if needs_of(job).model))
    if not files:
        return
    asked = supervisor.ask(["sh", "-c", _UNREADABLE, "sh", *files], "models")
    if hidden := re.findall(r"^unreadable: (.*)", asked.stdout, re.MULTILINE):
        finding = f"cannot read {len(hidden)} of {len(files)} models, such as {hidden[0]}"
        yield problem(subject, finding, "mount the model folder in the container, at the same path")


def _check_llama(
    subject: str, supervisor: Supervisor, environment: Environment, programs: Collection[str]
) -> Check:
    on_gpu = environment.backend != "cpu"
    try:
        llama = LlamaInstall(supervisor, environment, None, circumstances=None, programs=sorted(programs))
        found = {name: llama.program(name) for name in sorted(programs)}
        helps = {name: llama.help(found[name]) for name in found if name in _USUAL_ARGUMENTS}
    except JobFailed as failure:
        return problem(
            subject, failure.reason, "set `bin_dir` to the programs' folder, or a `source` to build from"
        )
    try:
        listed, device = (llama.devices(), llama.device()) if on_gpu else (None, None)
        for name, help_text in helps.items():
            _USUAL_ARGUMENTS[name](help_text, model="m", gpu=on_gpu, device=device)
    except JobFailed as failure:
        return problem(subject, failure.reason, "`llama-bench --list-devices` shows the names for `device`")
    except UnsupportedFlag as error:
        return problem(subject, str(error), "install a newer llama.cpp")
    finding = f"{Path(found[min(programs)].path).parent}, build {llama.commit() or 'unknown'}"
    if listed is None:
        return fine(subject, finding)
    backend = environment.backend
    usable = [
        d
        for d in listed
        if backend_of(d.id, backend) == backend and (environment.device or "llvmpipe" not in d.name)
    ]
    if not usable:
        fix = _DEVICE_FIXES.get(backend, f"use a build with {backend}, and give the environment the GPU")
        return problem(subject, f"it sees no {device_prefix(backend)} GPU, and would run on the CPU", fix)
    wanted = items_of("devices", device) if device else [d.id for d in usable]
    chosen = [d for d in usable if d.id in wanted]
    if len(chosen) < len(wanted):
        return problem(
            subject, f"it has no {device}", f"set `device` to one of: {', '.join(d.id for d in usable)}"
        )
    return fine(subject, f"{finding}, on {' and '.join(f'{d.id} ({d.name})' for d in chosen)}")


def _check_flags(
    subject: str, supervisor: Supervisor, environment: Environment, jobs: Sequence[Job]
) -> Iterator[Check]:
    """Checks that the programs take the presets' flags. A llama.cpp that gpubench builds is asked as last built."""
    wanted = {(name, flag) for job in jobs for name in needs_of(job).programs for flag in job.flags.items()}
    built = build_cache.latest(environment.label) if environment.build else None
    if wanted and environment.build and not built:
        yield warning(
            subject, "their flags are unchecked, since nothing is built yet", "ask again after a night"
        )
    elif wanted:
        llama, faults = (
            LlamaInstall(supervisor, environment, built.bin_dir if built else None, circumstances="doctor"),
            [],
        )
        for name, flag in sorted(wanted, key=str):
            try:
                program = llama.program(name)
                for setting, value in llama.own_settings(program, dict([flag])).items():
                    if setting != "load_mode":  # the dialect has older spellings of it
                        Options(llama.help(program)).spell(setting, value)
            except UnsupportedFlag as error:
                faults.append(str(error))
            except JobFailed:  # the check of the programs reports it
                return
        fix = "correct the flag, keep the preset from this environment, or use a llama.cpp that has it"
        yield from (problem(subject, fault, fix) for fault in dict.fromkeys(faults))
        if not faults:
            yield fine(subject, f"llama.cpp takes {', '.join(sorted({name for _, (name, _) in wanted}))}")


def _check_pythons(
    subject: str, supervisor: Supervisor, environment: Environment, jobs: Sequence[Job]
) -> Iterator[Check]:
    """Checks torch in each Python that a job needs it in. Any other that the config names need only start."""
    on_gpu: dict[str, bool] = {}
    for job in jobs:
        if (needs := needs_of(job)).torch:
            python = all_suites()[job.suite].python(environment)
            on_gpu[python] = on_gpu.get(python, False) or (needs.gpu and environment.backend != "cpu")
    for python in on_gpu:
        yield _check_torch(subject, supervisor, python, on_gpu=on_gpu[python])
    if environment.python and not on_gpu:
        asked = supervisor.ask([environment.python, "-V"], "python")
        if asked.ok:
            yield fine(subject, asked.text.strip())
        else:
            yield problem(subject, f"{environment.python}: {asked.reason}", "correct `python`")


def _check_torch(subject: str, supervisor: Supervisor, python: str, *, on_gpu: bool) -> Check:
    asked = supervisor.ask([python, "-c", _TORCH], "torch")
    seen = re.search(r"^torch \S+ sees (\d+) GPU", asked.stdout, re.MULTILINE)
    if not seen:
        return problem(
            subject, f"{python}: {asked.reason}", "install torch for it, or set `python` to one that has it"
        )
    if on_gpu and seen[1] == "0":
        return problem(
            subject, seen[0], "install torch's CUDA or ROCm build, and give the environment the GPU"
        )
    return fine(subject, seen[0])


def _check_toolchain(subject: str, environment: Environment, recipe: Recipe) -> Iterator[Check]:
    place = with_our_tools(recipe.build_in or environment.place)
    try:
        with _supervisor_if_free(place, None) as supervisor:
            toolchain = find_toolchain(supervisor, environment.backend, recipe)
            lacking = lacking_for_vulkan(supervisor, recipe) if environment.backend == "vulkan" else []
    except MissingTools as missing:
        yield problem(subject, missing.finding, missing.fix)
        return
    except JobFailed as failure:
        if failure.status is Status.DEFERRED:
            raise
        yield problem(subject, failure.reason, _how_to_start(place))
        return
    yield fine(subject, toolchain.description)
    if SPIRV_HEADERS in lacking:
        fix = "install spirv-headers (Fedora: spirv-headers-devel), or set VULKAN_SDK"
        yield problem(
            subject, f"has no {SPIRV_HEADERS}, without which llama.cpp does not build for Vulkan", fix
        )
    if extensions := [name for name in lacking if name != SPIRV_HEADERS]:
        finding = f"its glslc lacks {', '.join(extensions)}, so builds will be slower on a GPU that has them"
        yield warning(subject, finding, "install LunarG's Vulkan SDK, and set VULKAN_SDK: see docs/builds.md")
    if "ccache" not in toolchain.helpers:
        yield warning(
            subject, "has no ccache, so going back to an old commit compiles it anew", "install ccache"
        )
