"""Whether a run really used the GPUs that it was meant for. llama.cpp exits 0 when it falls back to the CPU."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from gpubench_ops.host.gpus.device import Identity
from gpubench_ops.llama.backends import KNOWN_BACKENDS, backend_of, device_prefix
from gpubench_ops.llama.logs.bench_output import parse_bench
from gpubench_ops.llama.logs.devices import DeviceBanner, UsedDevice, parse_banners, used_devices
from gpubench_ops.llama.logs.facts import offloaded_layers
from gpubench_ops.llama.logs.failures import no_gpu_line
from gpubench_ops.llama.settings import Settings, fits_itself, items_of
from gpubench_ops.records import Environment, Status

# Builds keep adding keys to the banner; a new key must not look like a changed GPU.
_CAPABILITIES = ("matrix cores", "fp16", "compute capability", "architecture")
VENDOR_NAMES = {"nvidia": "NVIDIA|GeForce", "amd": "AMD|Radeon", "intel": "Intel"}
_CHOOSE_GPUS = {"devices", "tensor_split"}


@dataclass(frozen=True)
class Placement:
    backend: str
    status: Status = Status.OK
    reason: str | None = None
    banner: DeviceBanner | None = None

    @property
    def capabilities(self) -> str | None:
        properties = self.banner.properties if self.banner else {}
        return (
            ", ".join(f"{name}: {properties[name]}" for name in _CAPABILITIES if name in properties) or None
        )


def _on_cpu(reason: str) -> Placement:
    return Placement("cpu", Status.CPU_FALLBACK, reason)


def find_placement(
    text: str, environment: Environment, *, gpus: Sequence[Identity], device: str | None, settings: Settings
) -> Placement:
    """Works out where a run loaded its model. What its `settings` keep on the CPU is no fall-back.

    A verbose log names the devices; a quiet one has only banners and rows.
    """
    backend, prefix, named = environment.backend, device_prefix(environment.backend), used_devices(text)
    used = [one for one in named if backend_of(one.id, backend) != "rpc"]
    if "rpc" in settings and used == named and re.search("model buffer size|using device", text):
        return Placement(backend, Status.ENVIRONMENT_ERROR, f"no device of {settings['rpc']} was used")
    backends = {backend_of(one.id, backend) for one in used}
    if backend == "cpu":
        return Placement("+".join(sorted(backends & set(KNOWN_BACKENDS))) or "cpu")
    banners = [banner for banner in parse_banners(text) if banner.id.startswith(prefix)]
    devices = items_of("devices", settings.get("devices", device or ""))
    layers_asked = 0 if fits_itself(settings) or devices == ["none"] else settings.get("n_gpu_layers")
    if not used:
        if reason := _sign_of_cpu(text, backend, all_on_cpu=layers_asked == 0):
            return _on_cpu(reason)
        chosen = [
            b for b in banners if b.id in devices or (len(banners) <= max(len(gpus), 1) and devices == [""])
        ]
        if not chosen:
            return Placement(backend)
        used, backends = [UsedDevice(banner.id, banner.name) for banner in chosen], {backend}
    names = ", ".join(f"{d.id} ({d.name})" for d in used)
    layers = offloaded_layers(text)
    if layers and layers[0] < (layers[1] if layers_asked is None else min(layers[1], int(layers_asked))):
        return _on_cpu(f"only {layers[0]} of {layers[1]} layers went to the GPU")
    if "llvmpipe" in names and not environment.device:
        return _on_cpu(f"{names} is a software device")
    chooses = settings.keys() & _CHOOSE_GPUS or settings.get("split_mode") == "none"
    lacking = len(used) < len(gpus) and not chooses
    if backends != {backend} or lacking or any(_is_elsewhere(one, gpus, environment) for one in used):
        wanted = f"{len(gpus)} configured GPUs" if len(gpus) > 1 else "configured GPU"
        reason = f"it ran on {names}, not on the {wanted} through {prefix}; set the environment's `device`"
        return Placement("+".join(sorted(backends)), Status.ENVIRONMENT_ERROR, reason)
    return Placement(backend, banner=next((b for b in banners if b.id == used[0].id), None))


def _is_elsewhere(used: UsedDevice, gpus: Sequence[Identity], environment: Environment) -> bool:
    if used.pci_address:
        return bool(gpus) and used.pci_address.lower()[-12:] not in [gpu.address for gpu in gpus]
    vendors = {gpu.vendor for gpu in gpus}  # older builds print no address
    if environment.device or not vendors or not vendors <= VENDOR_NAMES.keys():
        return False
    return any(re.search(VENDOR_NAMES[other], used.name or "") for other in VENDOR_NAMES.keys() - vendors)


def _sign_of_cpu(text: str, backend: str, *, all_on_cpu: bool) -> str | None:
    line, prefix = no_gpu_line(text), device_prefix(backend)
    if line and re.search(f"{prefix}(?!_init)|usable GPU", line, re.IGNORECASE):
        return line
    if "model buffer size" in text and not all_on_cpu:
        return "the model was loaded into host memory only"
    for row in parse_bench(text):
        backends = row.backends or prefix
        # The HIP backend has gone by both names, and one that we do not know may go by any.
        named = re.search("ROCm|HIP|CUDA" if backend == "hip" else prefix, backends) or (
            backend not in KNOWN_BACKENDS and row.gpu_backends
        )
        if not named or (row.samples and row.lists_every_gpu and not row.gpu_info):
            return f"llama-bench found no {prefix} device (its backends: {row.backends})"
    return None
