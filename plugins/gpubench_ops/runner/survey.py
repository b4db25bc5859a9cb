"""The part of a fingerprint that is known before any suite runs."""

import re

from gpubench_ops.host.machine import machine_fingerprint
from gpubench_ops.host.privacy.variables import fingerprint_value, llama_setting
from gpubench_ops.host.supervisor import Supervisor
from gpubench_ops.records import Environment

# AMD's driver is mostly in user space, so it belongs to the environment.
_SURVEY = r"""[ -r /etc/os-release ] && . /etc/os-release && echo "os: $PRETTY_NAME"
rocm=${ROCM_PATH:-/opt/rocm}
[ "$1" = hip ] && echo "driver: ROCm $(cat "$rocm"/.info/version || cat "$rocm"/core/.info/version ||
  { cat "$rocm"/core-*/.info/version | tail -n 1 | grep .; } || hipconfig --version)"
[ "$1" = vulkan ] && vulkaninfo --summary
[ "$1" = sycl ] && sycl-ls
for file in /etc/llama.cpp/config.ini "${XDG_CONFIG_HOME:-$HOME/.config}/llama.cpp/config.ini"; do
  [ -r "$file" ] && sed 's/^/llama: /' "$file" && echo
done
env | grep -E '^(LLAMA_ARG_|GGML_)' | sort | sed 's/^/llama: /'
true"""
_SETTING = re.compile(r"^llama: *([\w-]+) *= *(.*?)\s*$", re.MULTILINE)
_PCI_VENDORS = {"amd": "0x1002", "intel": "0x8086"}


def vulkan_driver(summary: str, vendor: str | None) -> str | None:
    """Returns the GPU's driver from `vulkaninfo --summary`, which may list other GPUs and a software one first."""
    devices = [
        dict(re.findall(r"^\s+(\w+) *= *(.*\S)", block, re.MULTILINE))
        for block in re.split(r"^GPU\d+:", summary, flags=re.MULTILINE)[1:]
    ]
    ours = [device for device in devices if vendor and device.get("vendorID") == _PCI_VENDORS.get(vendor)]
    real = [device for device in devices if not device.get("deviceType", "").endswith("_CPU")]
    drivers = {device["driverInfo"] for device in ours or real or devices if "driverInfo" in device}
    return " + ".join(sorted(drivers)) or None


def survey(supervisor: Supervisor, environment: Environment) -> dict[str, str | None]:
    """Returns the fingerprint's fields for the machine, the GPU and the environment."""
    gpu = supervisor.gpu
    place = environment.place
    variables = [f"{k}={fingerprint_value(k, v, place.shown)}" for k, v in sorted(place.variables.items())]
    fields = {
        **machine_fingerprint(),
        **(gpu.fingerprint() if gpu else {}),
        "image": supervisor.launcher.prepare(),
        "variables": " ".join(variables) or "none",
    }
    user_space = "" if gpu and gpu.identity.vendor == "nvidia" else environment.backend
    answer = supervisor.script_output(_SURVEY, user_space, label="survey")
    found = dict(re.findall(r"^(os|driver): (.*\S)", answer, re.MULTILINE))
    vulkan = vulkan_driver(answer, gpu.identity.vendor if gpu else None)
    level_zero = re.search(r"^\[\w*level_zero:gpu.* \[(\d[^\]]*)\]\s*$", answer, re.MULTILINE)
    drivers = [
        name
        for name in (
            found.get("driver"),
            vulkan,
            level_zero and f"Level Zero {level_zero[1]}",
            fields.get("driver"),
        )
        if name and name != "ROCm"
    ]
    # What llama.cpp takes from its config.ini or from variables that gpubench did not set.
    inherited = {k: v for k, v in _SETTING.findall(answer) if k not in place.variables}
    return {
        **fields,
        "os": found.get("os"),
        "driver": ", ".join(drivers) or None,
        "llama_settings": " ".join(llama_setting(*setting) for setting in inherited.items()) or "none",
    }
