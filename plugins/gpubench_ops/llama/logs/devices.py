"""The devices that llama.cpp found, and those that it used."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from gpubench_ops.llama.logs.buffers import META, buffer_lines, is_host
from gpubench_ops.llama.logs.text import by_model, plain_lines

_VULKAN_BANNER = re.compile(r"(?:ggml_vulkan: (\d+) = |\bVulkan(\d+): )(.+?) \| (uma: .*)")
_CUDA_HEADING = re.compile(r"found \d+ (CUDA|ROCm|MUSA) devices")
_CUDA_BANNER = re.compile(r"\bDevice (\d+): (.+?), (?:compute capability ([\d.]+)|(gfx\w+)(?: \(\w+\))?)(.*)")
_LISTED = re.compile(r"\s*([A-Za-z][^\s:]*): (.+) \((\d+) MiB, \d+ MiB free\)\s*")
_USING = re.compile(r"using device (\S+) \((.*)\) - \d+ MiB free")
_META_MEMBER = re.compile(r": - device \d+: (\S+)(?: \((.*)\))?")
_ADDRESS = re.compile(r"(.*)\) \((?:([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.\d)|unknown id)")


@dataclass(frozen=True)
class DeviceBanner:
    id: str
    name: str
    properties: dict[str, str]

    @property
    def coopmat(self) -> str | None:
        """As printed: `none`, `KHR_coopmat`, `NV_coopmat2` and so on. None if the banner does not say."""
        return self.properties.get("matrix cores")


@dataclass(frozen=True)
class ListedDevice:
    id: str
    name: str
    total_mib: int


@dataclass(frozen=True)
class UsedDevice:
    id: str
    name: str | None
    pci_address: str | None = None


def parse_banners(text: str) -> list[DeviceBanner]:
    """Every device that a backend announced, once each. The first is not always the one in use."""
    banners: list[DeviceBanner] = []
    backend = "CUDA"
    for line in plain_lines(text):
        if heading := _CUDA_HEADING.search(line):
            backend = heading[1]
        elif match := _VULKAN_BANNER.search(line):
            banners.append(DeviceBanner(f"Vulkan{match[1] or match[2]}", match[3], _pairs(match[4], "|")))
        elif match := _CUDA_BANNER.search(line):
            kind = {"compute capability": match[3]} if match[3] else {"architecture": match[4]}
            device = f"{'ROCm' if match[4] else backend}{match[1]}"
            banners.append(DeviceBanner(device, match[2], kind | _pairs(match[5], ",")))
    return list({(banner.id, banner.name): banner for banner in banners}.values())


def _pairs(text: str, separator: str) -> dict[str, str]:
    parts = (part.partition(":") for part in text.split(separator))
    return {key.strip(): value.strip() for key, colon, value in parts if colon}


def parse_device_list(text: str) -> list[ListedDevice]:
    """The GPUs in the output of `--list-devices`, which also lists BLAS libraries, with no memory."""
    matches = (_LISTED.fullmatch(line) for line in plain_lines(text))
    return [ListedDevice(m[1], m[2], int(m[3])) for m in matches if m and not is_host(m[1])]


def used_devices(text: str) -> list[UsedDevice]:
    """The GPUs that the main model was loaded for. Only a verbose log names them."""
    text, names = by_model(text)[0], {banner.id: banner.name for banner in parse_banners(text)}
    used: dict[str, UsedDevice] = {}
    for line in plain_lines(text):
        if match := _USING.search(line):
            address = _ADDRESS.fullmatch(match[2])
            name, pci = (address[1], address[2]) if address else (match[2], None)
            used[match[1]] = UsedDevice(match[1], name, pci and pci.lower())
        elif match := _META_MEMBER.search(line):
            used[match[1]] = UsedDevice(match[1], match[2] or names.get(match[1]))
    holders = {b.device: UsedDevice(b.device, names.get(b.device)) for b in buffer_lines(text) if b.mib}
    return _gpus(used) or _gpus(holders)


def _gpus(devices: Mapping[str, UsedDevice]) -> list[UsedDevice]:
    return [device for name, device in devices.items() if not (is_host(name) or name.startswith(META))]
