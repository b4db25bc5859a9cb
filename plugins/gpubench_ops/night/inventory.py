"""What is on this machine: containers, llama.cpp programs, toolchains and model folders."""

import os
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.gpus.device import GpuDevice, if_readable
from gpubench_ops.host.launchers import ask_engine
from gpubench_ops.host.supervisor import supervise
from gpubench_ops.llama.backends import backend_of, monitored_vendors
from gpubench_ops.llama.gguf.model_files import find_models
from gpubench_ops.llama.logs.devices import parse_device_list
from gpubench_ops.records import Backend, Place

_MODEL_FOLDERS = ("models", "~/models", "~/.cache/llama.cpp", "~/.lmstudio/models", "/models", "/srv/models")
_ENGINES = ("podman", "docker")
_LABELS = {"distrobox": "manager=distrobox", "toolbox": "com.github.containers.toolbox=true"}


@dataclass(frozen=True)
class Container:
    name: str
    kind: str
    backend: Backend | None  # as its name or image suggests


def find_containers() -> list[Container]:
    found: dict[str, Container] = {}
    for engine in filter(shutil.which, _ENGINES):
        for kind, label in _LABELS.items():  # a distrobox may carry the toolbox label too
            with suppress(JobFailed):
                listing = ask_engine(
                    engine, "ps", "--all", "--filter", f"label={label}", "--format", "{{.Names}} {{.Image}}"
                )
                for line in listing.splitlines():
                    name, _, image = line.partition(" ")
                    found.setdefault(
                        name, Container(name, kind, backend_in_name(name) or backend_in_name(image))
                    )
    return sorted(found.values(), key=lambda container: container.name)


def has_container(engine: str, name: str) -> bool:
    with suppress(JobFailed):
        return bool(ask_engine(engine, "container", "inspect", "--format", "{{.Id}}", name))
    return False


def backend_in_name(text: str) -> Backend | None:
    words: dict[Backend, str] = {
        "vulkan": "vulkan|radv|amdvlk",
        "hip": r"rocm|therock|\bhip\b",
        "cuda": "cuda",
        "sycl": "sycl|oneapi",
    }
    return next((backend for backend, word in words.items() if re.search(word, text, re.IGNORECASE)), None)


def find_model_folders() -> list[Path]:
    folders = dict.fromkeys(Path(name).expanduser().absolute() for name in _MODEL_FOLDERS)
    return [folder for folder in folders if folder.is_dir() and find_models([folder]).models]


def backend_of_programs(folder: Path) -> Backend:
    """Returns the first GPU backend for which these programs find a device, or else `cpu`."""
    for name in ("llama-completion", "llama-cli", "llama-bench"):
        if (folder / name).exists():
            with supervise(Place(), None, whole_host=False) as supervisor:
                listing = supervisor.ask([folder / name, "--list-devices"], name)
            ids = [device.id for device in parse_device_list(listing.text) if "llvmpipe" not in device.name]
            return backend_of(ids[0]) if ids else "cpu"
    return "cpu"


def gpu_for(backend: Backend, gpus: Sequence[GpuDevice]) -> GpuDevice | None:
    """Returns the GPU with the most memory of those that the backend can drive. That is seldom an iGPU."""
    fitting = [gpu for gpu in gpus if gpu.identity.vendor in monitored_vendors(backend)]
    return max(fitting, key=lambda gpu: if_readable(gpu.total_mib) or 0, default=None)


def buildable_backend(gpu: GpuDevice) -> Backend | None:
    """Returns a backend for this GPU whose compiler is installed here."""
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/local/cuda/bin", "/opt/rocm/bin"])
    if gpu.identity.vendor == "nvidia" and shutil.which("nvcc", path=path):
        return "cuda"
    if gpu.identity.vendor == "amd" and shutil.which("hipconfig", path=path):
        return "hip"
    return "vulkan" if shutil.which("glslc") and Path("/usr/include/vulkan/vulkan.hpp").exists() else None
