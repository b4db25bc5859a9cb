"""The gpubench.yaml that `gpubench init` writes: what is on this machine, with comments on the rest."""

import json
import re
import shutil
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.config.loading import host_name
from gpubench_ops.config.schema import LOCAL, UPSTREAM
from gpubench_ops.errors import InputError
from gpubench_ops.home import write_atomically
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.host.gpus.device import GpuDevice, if_readable
from gpubench_ops.night import inventory
from gpubench_ops.night.gpu_health import is_working
from gpubench_ops.night.inventory import Container
from gpubench_ops.records import Backend, Gpu
from gpubench_ops.records.job import IDLE_MIB

_TOP = f"""\
# gpubench's settings. `gpubench doctor` checks them against this machine; docs/configuration.md lists every key.
# The names of hosts, GPUs and environments name the history of results, so choose them before the first night.

schedule: "0 1 * * *"  # cron
timezone: UTC
# warehouse: postgresql://gpubench@localhost/gpubench  # without it, SQLite in the state folder

# An environment with a `source` builds llama.cpp from it each night.
sources:
  upstream:
    git: {UPSTREAM}
    # ref: pr/20377  # a branch, tag, commit or pull request

hosts:"""
_SUITES = """
# Each suite runs every model in every environment. Narrow it with patterns.
suites:
  load_time:
    repeats: 3
  gdn:
    repeats: 3
    # models: ["Qwen*", "!*BF16*"]
    # depths: [0, 32768]  # without it, one depth is chosen for each model
  output: {}  # whether the logits are still right
  server:  # llama-server's latency, chat, prompt cache and leaks
    repeats: 3
"""


@dataclass(frozen=True)
class Found:
    gpus: Sequence[GpuDevice]
    containers: Sequence[Container]
    model_folders: Sequence[Path]
    programs: Path | None  # the folder of a llama.cpp on the PATH
    backend: Backend  # of those programs, or else the best that can be built here


def inspect_machine() -> Found:
    gpus = find_gpus()
    llama_bench = shutil.which("llama-bench")
    programs = Path(llama_bench).absolute().parent if llama_bench else None
    if programs:
        backend = inventory.backend_of_programs(programs)
    else:
        backend = next(filter(None, map(inventory.buildable_backend, gpus)), "cpu")
    return Found(gpus, inventory.find_containers(), inventory.find_model_folders(), programs, backend)


def _scalar(value: object) -> str:
    text = str(value)
    is_plain = re.fullmatch(r"[\w/][\w./-]*", text, re.ASCII) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=False)


def _environment_name(container: str, taken: Collection[str]) -> str:
    name = stem = (
        re.sub(r"[^\w.-]", "-", container.removeprefix("llama-"), flags=re.ASCII).strip(".-")[:58] or "box"
    )
    for number in range(2, len(taken) + 2):
        name = f"{stem}-{number}" if name in taken else name
    return name


def _backend_keys(backend: Backend, found: Found) -> list[str]:
    keys = [f"backend: {backend}"]
    if backend != "cpu" and len(found.gpus) > 1:
        fitting = inventory.gpu_for(backend, found.gpus) or found.gpus[0]
        keys.append(f"gpu: gpu{found.gpus.index(fitting)}")
    return keys


def _entry(name: str, keys: Sequence[str], *, commented: bool = False) -> list[str]:
    return [f"{'# ' * commented}{line}" for line in (f"{_scalar(name)}:", *(f"  {key}" for key in keys))]


def _environments(found: Found) -> Iterator[str]:
    taken = {LOCAL}
    for container in found.containers:
        taken.add(name := _environment_name(container.name, taken))
        keys = [f"kind: {container.kind}", f"container: {_scalar(container.name)}"]
        if container.backend is None:
            yield "# Its name shows no backend. If it holds llama.cpp, take it in and set the right one."
        keys += _backend_keys(container.backend or "cpu", found)
        yield from _entry(name, keys, commented=container.backend is None)
    keys = _backend_keys(found.backend, found)
    keys.append(f"bin_dir: {_scalar(found.programs)}" if found.programs else "source: upstream")
    keys.append(
        "# python: /path/to/venv/bin/python  # with torch, for the vram_sweep and quantization suites"
    )
    unneeded = not found.programs and any(container.backend for container in found.containers)
    if unneeded:
        yield "# To build llama.cpp on the host as well:"
    elif found.gpus and found.backend == "cpu":
        lack = (
            "this llama.cpp sees no GPU" if found.programs else "no nvcc, hipconfig or Vulkan SDK was found"
        )
        yield f"# These will be CPU numbers: {lack}. Fix that, and set `backend`."
    yield from _entry(LOCAL, keys, commented=unneeded)


def _idle_memory(gpu: GpuDevice) -> tuple[str, str]:
    """Returns an `idle_mib` with room for the desktop to grow, and a remark on what was measured."""
    used, total = if_readable(gpu.used_mib) or 0, if_readable(gpu.total_mib)
    if used < IDLE_MIB / 2:
        return "", ""
    if is_working(gpu) or (total and used > total / 2):
        return "", f"; {used:,.0f} MiB are in use by more than a desktop: have `before` stop that"
    idle_mib = max(1.25 * used + 256, Gpu(allows_a_desktop=True).tolerated_mib(total))
    return f", idle_mib: {idle_mib:.0f}", f"; {used:,.0f} MiB are in use at rest"


def _gpus(found: Found) -> Iterator[str]:
    if found.gpus:
        yield "gpus:"
        for number, gpu in enumerate(found.gpus):
            name, (key, remark) = " ".join(gpu.identity.name.split()), _idle_memory(gpu)
            yield f"  gpu{number}: {{device: {_scalar(gpu.identity.address)}{key}}}  # {name}{remark}"
    elif found.backend != "cpu" or any(container.backend for container in found.containers):
        yield "gpus:"
        yield "  gpu0: {}  # no NVIDIA or AMD GPU answered, so there will be no VRAM or power figures"
    else:
        yield "# No NVIDIA or AMD GPU was found."


def _models(found: Found) -> Iterator[str]:
    if not found.model_folders:
        yield "models: []  # no models were found: list the folders of your .gguf files, as [~/models]"
        return
    yield "models:  # every .gguf under these folders"
    yield from (f"  - {_scalar(folder)}" for folder in found.model_folders)


def starter_config(found: Found) -> str:
    host = [
        *_gpus(found),
        *_models(found),
        "window_hours: 8  # a night stops after this long, and what is left goes first the next night",
        "environments:",
        *(f"  {line}" for line in _environments(found)),
    ]
    return "\n".join([_TOP, f"  {_scalar(host_name())}:", *(f"    {line}" for line in host), _SUITES])


def write_starter_config(path: Path, *, force: bool) -> Found:
    if path.is_dir():
        raise InputError.at(path, None, "is a folder")
    if not force and (path.exists() or path.is_symlink()):
        raise InputError.at(path, None, "exists already; --force replaces it")
    found = inspect_machine()
    write_atomically(path, starter_config(found))
    return found
