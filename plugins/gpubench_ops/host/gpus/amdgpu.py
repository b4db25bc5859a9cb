"""AMD GPUs, through amdgpu's sysfs files and DRM fdinfo."""

import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from gpubench_ops.host.gpus.apu_metrics import ApuThrottling, dram_reads_mb_s, is_of_an_apu
from gpubench_ops.host.gpus.device import MIB, GpuDevice, Identity, Unreadable, if_readable
from gpubench_ops.host.gpus.drm_clients import DrmClients
from gpubench_ops.host.gpus.hip_queues import nobody_works, queue_holders

_THERMAL_MARGIN_C = 1
_PINNED_PCT = 99
# Above what a display needs: a desktop at rest showed 2% on an RX 580, and 4K at 60 Hz is 2,000 MB/s.
_TRAFFIC_PCT, _TRAFFIC_MB_S = 10, 10_000
# From Kaveri to Strix Halo and the MI300A. A newer APU is known by its `gpu_metrics`.
_APU_IDS = re.compile(
    r"1002:(13[01].|98[357].|98E4|15D[8D]|15E7|163[68F]|164[CDE]|1681|1435|150[6E]|15BF|15C8|190[012]|13C0|13FE"
    r"|1586|1114|74A0)"
)
_FIRMWARE = ("imu", "mec", "mes", "rlc", "sdma", "smc")  # the blocks that compute depends on
_UNRECLAIMABLE = ("AnonPages", "Shmem", "SUnreclaim", "KernelStack", "PageTables", "Hugetlb")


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
        self._throttling = ApuThrottling()
        self._reachable: Collection[str] = ()
        uevent = dict(line.partition("=")[::2] for line in _text(folder / "uevent").splitlines())
        if uevent.get("DRIVER") != "amdgpu" or "PCI_SLOT_NAME" not in uevent:
            raise Unreadable("not an amdgpu device")
        name = if_readable(lambda: _text(folder / "product_name")) or f"AMD {uevent.get('PCI_ID', 'GPU')}"
        self.identity = Identity(address=uevent["PCI_SLOT_NAME"].lower(), name=name, vendor="amd")
        pci_id = uevent.get("PCI_ID")
        self.shares_host_memory = (
            not pci_id or bool(_APU_IDS.fullmatch(pci_id)) or is_of_an_apu(self._metrics())
        )
        self.power_includes_cpu = self.shares_host_memory
        # A discrete card's GTT is host memory across the bus, and no room to advise anybody to use.
        self._regions = ("vram", "gtt") if self.shares_host_memory else ("vram",)
        self._clients = DrmClients(root / "proc", self.identity.address, with_gtt=self.shares_host_memory)

    @property
    def render_nodes(self) -> list[Path]:
        return [self._root / "dev/dri" / path.name for path in self._folder.glob("drm/renderD*")]

    def _metrics(self) -> bytes:
        with suppress(OSError):
            return b"" if self._is_asleep() else (self._folder / "gpu_metrics").read_bytes()
        return b""

    def _is_asleep(self) -> bool:
        return if_readable(lambda: _text(self._folder / "power/runtime_status")) == "suspended"

    @contextmanager
    def _awake(self) -> Iterator[None]:
        """A card with no display sleeps, and its sensors answer nothing until somebody opens it."""
        with ExitStack() as opened:
            with suppress(OSError):
                for node in self.render_nodes if self._is_asleep() else ():
                    opened.enter_context(node.open("rb", buffering=0))
            yield

    def _mib(self, region: str, figure: str) -> float:
        return _number(self._folder / f"mem_info_{region}_{figure}") / MIB

    def used_mib(self) -> float:
        return sum(self._mib(region, "used") for region in self._regions)

    def total_mib(self) -> float:
        return sum(self._mib(region, "total") for region in self._regions)

    def room_mib(self) -> float:
        """The driver keeps the pages of freed buffers for the next, and MemAvailable counts them as taken."""
        try:
            kib = dict(re.findall(r"^(\w+): +(\d+)", _text(self._root / "proc/meminfo"), re.MULTILINE))
            unreclaimable_kib = sum(int(kib.get(name, 0)) for name in _UNRECLAIMABLE)
            on_host = (int(kib["MemTotal"]) - unreclaimable_kib) / 1024 - self._mib("gtt", "used")
            return on_host + self._mib("vram", "total") - self._mib("vram", "used")
        except (Unreadable, KeyError):
            return super().room_mib()

    def busy_pct(self) -> float:
        return 0 if self._is_asleep() else _number(self._folder / "gpu_busy_percent")

    def only_seems_busy(self) -> bool:
        if (if_readable(self.busy_pct) or 0) < _PINNED_PCT:
            return False
        nodes = self._compute_nodes()
        own = [nodes[node.name] / "gpu_id" for node in self.render_nodes if node.name in nodes]
        holders = queue_holders(self._root, [if_readable(partial(_text, path)) or "" for path in own])
        return bool(holders) and nobody_works(
            self._root / "proc", holders, self._clients.engines_s, self._moves_data
        )

    def _moves_data(self) -> bool | None:
        if (reads := dram_reads_mb_s(self._metrics())) is not None:
            return reads >= _TRAFFIC_MB_S
        return if_readable(lambda: _number(self._folder / "mem_busy_percent") >= _TRAFFIC_PCT)

    def look_for_processes(self, pids: set[int] | None) -> None:
        self._clients.look_for(pids)

    def processes(self) -> dict[int, float | None]:
        return self._clients.memory(if_readable(self.used_mib))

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
        """An APU says so itself. For a discrete card this tells whether it sits at a limit."""
        if self.shares_host_memory and (said := self._throttling.reasons(self._metrics())) is not None:
            return said
        hot = if_readable(
            lambda: self.temperature_c() >= _number(self._hwmon / "temp1_crit") / 1000 - _THERMAL_MARGIN_C
        )
        capped = if_readable(lambda: self.power_w() >= 0.99 * _number(self._hwmon / "power1_cap") / 1e6 > 0)
        if hot is None and capped is None:
            raise Unreadable("sysfs gives no temperature or power limit")
        return {reason for reason, reached in (("thermal slowdown", hot), ("power cap", capped)) if reached}

    def fingerprint(self) -> dict[str, str | None]:
        def text(name: str) -> str | None:
            return if_readable(lambda: _text(self._folder / name))

        with self._awake():
            cap = if_readable(lambda: _number(self._hwmon / "power1_cap"))
            clocks = map(int, re.findall(r"(\d+)Mhz", text("pp_dpm_sclk") or ""))
            level = text("power_dpm_force_performance_level")
            firmware = {name: text(f"fw_version/{name}_fw_version") for name in _FIRMWARE}
        gtt_mib = if_readable(lambda: self._mib("gtt", "total"))
        return {
            "gpu_name": self.identity.name,
            # Only a module built outside the kernel tree has a version.
            "driver": if_readable(lambda: "amdgpu " + _text(self._root / "sys/module/amdgpu/version")),
            "power_limit_w": f"{cap / 1e6:g}" if cap else None,
            "max_clock_mhz": str(max(clocks, default=0) or "") or None,
            "performance_level": level,
            # As it is in effect, whether the kernel's command line set it or modprobe.d.
            "gtt_gib": f"{gtt_mib / 1024:.0f}" if gtt_mib else None,
            **{
                f"firmware_{name}": version
                for name, version in firmware.items()
                if (version or "").strip("0x")
            },
        }

    def restrict_to(self, render_nodes: Collection[str]) -> None:
        self._reachable = render_nodes

    def _compute_nodes(self) -> dict[str, Path]:
        """Returns the compute driver's folder for each GPU, in its order, by the name of the render node."""
        nodes = (self._root / "sys/class/kfd/kfd/topology/nodes").glob("*/properties")
        folders: dict[str, Path] = {}
        for node in sorted(nodes, key=lambda path: int(path.parent.name)):
            with suppress(Unreadable):
                minors = re.findall(r"^drm_render_minor ([1-9]\d*)", _text(node), re.MULTILINE)
                folders |= {f"renderD{minor}": node.parent for minor in minors}
        return folders

    def selecting_variables(self) -> dict[str, str]:
        """ROCm numbers the GPUs in the order of the compute driver's nodes, and skips those that it cannot open."""
        own, names = {node.name for node in self.render_nodes}, list(self._compute_nodes())
        if len(names) < 2 or own.isdisjoint(names):
            return {}
        seen = [name for name in names if name in (self._reachable or names)]
        # Past the end it selects none, which is better than another GPU under this one's name.
        return {
            "ROCR_VISIBLE_DEVICES": str(next((at for at, name in enumerate(seen) if name in own), len(seen)))
        }


def find(root: Path = Path("/")) -> list[GpuDevice]:
    devices: list[GpuDevice] = []
    for card in sorted((root / "sys/class/drm").glob("card*")):
        if re.fullmatch(r"card\d+", card.name):  # not a connector, such as card0-DP-1
            with suppress(Unreadable):
                devices.append(AmdDevice(card / "device", root))
    return devices
