"""AMD GPUs, through amdgpu's sysfs files and DRM fdinfo."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpubench_ops.host.gpus.device import MIB, GpuDevice, Identity, Unreadable, if_readable

_MIB_PER_UNIT = {"": 2**-20, "KiB": 2**-10, "MiB": 1.0, "GiB": 2.0**10}
_SIZE = re.compile(r"([0-9]{1,20})\s*(KiB|MiB|GiB|)")

_THERMAL_MARGIN_C = 1


@dataclass(frozen=True)
class DrmClient:
    address: str | None
    client_id: str | None
    memory_mib: float | None  # VRAM and GTT: on an APU the model sits in GTT


def parse_fdinfo(text: str) -> DrmClient:
    """Reads the memory of one DRM client from the text of /proc/PID/fdinfo/FD."""
    fields = {
        name.strip(): value.strip() for name, _, value in (line.partition(":") for line in text.splitlines())
    }
    sizes = []
    for region in ("vram", "gtt"):
        # New kernels print the same figure under both names.
        value = fields.get(f"drm-resident-{region}") or fields.get(f"drm-memory-{region}", "")
        if size := _SIZE.fullmatch(value):
            sizes.append(int(size[1]) * _MIB_PER_UNIT[size[2]])
    return DrmClient(fields.get("drm-pdev"), fields.get("drm-client-id"), sum(sizes) if sizes else None)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError as error:
        raise Unreadable(f"{path.name}: {error.strerror}") from error


def _number(path: Path) -> float:
    try:
        return float(_text(path))
    except ValueError as error:
        raise Unreadable(f"{path.name} holds no number") from error


class AmdDevice(GpuDevice):
    source = "amdgpu"
    may_list_too_little = True  # ROCm's allocations do not always show in fdinfo

    def __init__(self, folder: Path, root: Path = Path("/")) -> None:
        self._folder = folder
        self._root = root
        self._hwmon = next(folder.glob("hwmon/hwmon*"), folder / "hwmon")
        self._open_files: dict[int, list[Path]] = {}
        uevent = dict(line.partition("=")[::2] for line in _text(folder / "uevent").splitlines())
        if uevent.get("DRIVER") != "amdgpu" or "PCI_SLOT_NAME" not in uevent:
            raise Unreadable("not an amdgpu device")
        name = if_readable(lambda: _text(folder / "product_name")) or f"AMD {uevent.get('PCI_ID', 'GPU')}"
        self.identity = Identity(address=uevent["PCI_SLOT_NAME"].lower(), name=name, vendor="amd")

    def _vram_and_gtt_mib(self, figure: str) -> float:
        return sum(_number(self._folder / f"mem_info_{region}_{figure}") for region in ("vram", "gtt")) / MIB

    def used_mib(self) -> float:
        return self._vram_and_gtt_mib("used")

    def total_mib(self) -> float:
        return self._vram_and_gtt_mib("total")

    def look_for_processes(self, pids: set[int] | None) -> None:
        proc = self._root / "proc"
        found = {} if pids is None else dict(self._open_files)
        for pid in pids if pids is not None else (int(path.name) for path in proc.glob("[0-9]*")):
            files = []
            with suppress(OSError):
                for link in (proc / str(pid) / "fd").iterdir():
                    with suppress(OSError):
                        if link.readlink().is_relative_to("/dev/dri"):
                            files.append(proc / str(pid) / "fdinfo" / link.name)
            if files:
                found[pid] = files
        self._open_files = found

    def processes(self) -> dict[int, float | None]:
        memory: dict[int, float | None] = {}
        counted = set()
        for pid, files in self._open_files.items():
            for file in files:
                try:
                    client = parse_fdinfo(_text(file))
                except Unreadable:
                    continue
                key = client.client_id or file
                if (
                    client.address in (self.identity.address, None)
                    and client.memory_mib
                    and key not in counted
                ):
                    counted.add(key)  # a duplicated or inherited descriptor is the same client
                    memory[pid] = (memory.get(pid) or 0) + client.memory_mib
        return memory

    def power_w(self) -> float:
        average = if_readable(lambda: _number(self._hwmon / "power1_average"))
        return (_number(self._hwmon / "power1_input") if average is None else average) / 1e6

    def energy_j(self) -> float:
        return _number(self._hwmon / "energy1_input") / 1e6

    def temperature_c(self) -> float:
        return _number(self._hwmon / "temp1_input") / 1000

    def clock_mhz(self) -> float:
        return _number(self._hwmon / "freq1_input") / 1e6

    def throttling(self) -> set[str]:
        """sysfs has no flag for it, so this tells whether the GPU sits at a limit."""
        hot = if_readable(
            lambda: self.temperature_c() >= _number(self._hwmon / "temp1_crit") / 1000 - _THERMAL_MARGIN_C
        )
        capped = if_readable(lambda: self.power_w() >= 0.99 * _number(self._hwmon / "power1_cap") / 1e6 > 0)
        if hot is None and capped is None:
            raise Unreadable("sysfs gives no temperature or power limit")
        return {reason for reason, reached in (("thermal slowdown", hot), ("power cap", capped)) if reached}

    def fingerprint(self) -> dict[str, str | None]:
        cap = if_readable(lambda: _number(self._hwmon / "power1_cap"))
        clocks = re.findall(r"(\d+)Mhz", if_readable(lambda: _text(self._folder / "pp_dpm_sclk")) or "")
        return {
            "gpu_name": self.identity.name,
            # Only a module built outside the kernel tree has a version.
            "driver": if_readable(lambda: "amdgpu " + _text(self._root / "sys/module/amdgpu/version")),
            "power_limit_w": f"{cap / 1e6:g}" if cap else None,
            "max_clock_mhz": clocks[-1] if clocks else None,
            "performance_level": if_readable(
                lambda: _text(self._folder / "power_dpm_force_performance_level")
            ),
        }

    def selecting_variables(self) -> dict[str, str]:
        """ROCm numbers the GPUs in the order of the compute driver's nodes."""
        render_nodes = {path.name.removeprefix("renderD") for path in self._folder.glob("drm/renderD*")}
        nodes = (self._root / "sys/class/kfd/kfd/topology/nodes").glob("*/properties")
        minors = []
        for node in sorted(nodes, key=lambda path: int(path.parent.name)):
            with suppress(Unreadable):
                minors += re.findall(r"^drm_render_minor ([1-9]\d*)", _text(node), re.MULTILINE)
        mine = [index for index, minor in enumerate(minors) if minor in render_nodes]
        return {"ROCR_VISIBLE_DEVICES": str(mine[0])} if mine and len(minors) > 1 else {}


def find(root: Path = Path("/")) -> list[GpuDevice]:
    devices: list[GpuDevice] = []
    for card in sorted((root / "sys/class/drm").glob("card*")):
        if re.fullmatch(r"card\d+", card.name):  # not a connector, such as card0-DP-1
            with suppress(Unreadable):
                devices.append(AmdDevice(card / "device", root))
    return devices
