"""Whether a run really used the GPU that it was meant for. llama.cpp exits 0 when it falls back to the CPU."""

import re
from dataclasses import dataclass

from gpubench_ops.llama.logs.bench_output import parse_bench
from gpubench_ops.llama.logs.devices import DeviceBanner, UsedDevice, parse_banners, used_devices
from gpubench_ops.llama.logs.facts import offloaded_layers
from gpubench_ops.llama.logs.failures import no_gpu_line
from gpubench_ops.records import Backend, Environment, Status

DEVICE_PREFIXES: dict[Backend, str] = {"vulkan": "Vulkan", "cuda": "CUDA", "hip": "ROCm"}
# Builds keep adding keys to the banner; a new key must not look like a changed GPU.
_CAPABILITIES = ("matrix cores", "fp16", "compute capability", "architecture")
_OTHER_VENDORS = {"nvidia": "Intel|AMD|Radeon", "amd": "Intel|NVIDIA|GeForce"}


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
    text: str, environment: Environment, *, address: str | None, device: str | None, vendor: str | None = None
) -> Placement:
    """Works out where a run loaded its model. A verbose log names the device; a quiet one has only banners and
    rows.
    """
    used = used_devices(text)
    backends = {
        backend for backend, prefix in DEVICE_PREFIXES.items() for d in used if d.id.startswith(prefix)
    }
    if environment.backend == "cpu":
        return Placement("+".join(sorted(backends)) or "cpu")
    prefix = DEVICE_PREFIXES[environment.backend]
    banners = [banner for banner in parse_banners(text) if banner.id.startswith(prefix)]
    if not used:
        if reason := _sign_of_cpu(text, prefix):
            return _on_cpu(reason)
        chosen = [banner for banner in banners if banner.id == device or len(banners) == 1]
        if not chosen:
            return Placement(environment.backend)
        used, backends = [UsedDevice(chosen[0].id, chosen[0].name)], {environment.backend}
    names = ", ".join(f"{d.id} ({d.name})" for d in used)
    if (layers := offloaded_layers(text)) and layers[0] < layers[1]:
        return _on_cpu(f"only {layers[0]} of {layers[1]} layers went to the GPU")
    if "llvmpipe" in names and not environment.device:
        return _on_cpu(f"{names} is a software device")
    elsewhere = any(address and d.pci_address and d.pci_address.lower()[-12:] != address for d in used)
    if vendor in _OTHER_VENDORS and not environment.device:  # older builds print no address
        elsewhere |= any(not d.pci_address and re.search(_OTHER_VENDORS[vendor], d.name or "") for d in used)
    if backends != {environment.backend} or elsewhere:
        reason = (
            f"it ran on {names}, not on the configured GPU through {prefix}; set the environment's `device`"
        )
        return Placement("+".join(sorted(backends)), Status.ENVIRONMENT_ERROR, reason)
    return Placement(environment.backend, banner=next((b for b in banners if b.id == used[0].id), None))


def _sign_of_cpu(text: str, prefix: str) -> str | None:
    line = no_gpu_line(text)
    if line and re.search(f"{prefix}(?!_init)|usable GPU", line, re.IGNORECASE):
        return line
    if "model buffer size" in text:
        return "the model was loaded into host memory only"
    for row in parse_bench(text):
        # The HIP backend has gone by both names.
        named = re.search("ROCm|HIP|CUDA" if prefix == "ROCm" else prefix, row.backends or prefix)
        if not named or (row.samples and not row.gpu_info):
            return f"llama-bench found no {prefix} device (its backends: {row.backends})"
    return None
