"""The memory of a GPU's clients, from /proc/PID/fdinfo."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_MIB_PER_UNIT = {"": 2**-20, "KiB": 2**-10, "MiB": 1.0, "GiB": 2.0**10}
_SIZE = re.compile(r"([0-9]{1,20})\s*(KiB|MiB|GiB|)")
_ENGINE_NS = re.compile(r"^drm-engine-(?:gfx|compute):\s*([0-9]{1,20}) ns", re.MULTILINE)
_FRESH_S = 0.1


@dataclass(frozen=True)
class DrmClient:
    address: str | None
    client_id: str | None
    memory_mib: float | None  # VRAM and GTT: on an APU the model sits in GTT
    vram_mib: float = 0  # with what was meant for VRAM, and found no room there
    engines_s: float = 0  # for how long the GPU has drawn or computed for it


def parse_fdinfo(text: str) -> DrmClient:
    """Reads the memory of one DRM client from the text of /proc/PID/fdinfo/FD."""
    fields = {
        name.strip(): value.strip() for name, _, value in (line.partition(":") for line in text.splitlines())
    }

    def mib(*names: str) -> float | None:
        size = _SIZE.fullmatch(next(filter(None, map(fields.get, names)), ""))
        return int(size[1]) * _MIB_PER_UNIT[size[2]] if size else None

    # New kernels print the same figure under both names.
    vram, gtt = (mib(f"drm-resident-{region}", f"drm-memory-{region}") for region in ("vram", "gtt"))
    both = None if vram is None and gtt is None else (vram or 0) + (gtt or 0)
    wanted = (vram or 0) + (mib("amd-evicted-vram") or 0)
    engines_s = sum(map(int, _ENGINE_NS.findall(text))) / 1e9
    return DrmClient(fields.get("drm-pdev"), fields.get("drm-client-id"), both, wanted, engines_s)


def fdinfo_files(proc: Path, pid: int) -> list[Path]:
    files = []
    with suppress(OSError):
        for link in (proc / str(pid) / "fd").iterdir():
            with suppress(OSError):
                if link.readlink().is_relative_to("/dev/dri"):
                    files.append(proc / str(pid) / "fdinfo" / link.name)
    return files


class DrmClients:
    """Follows the job's own clients closely, and the others only when everybody is looked for.

    On older kernels a reading walks all of a client's buffers, under a lock that its submissions need.
    """

    def __init__(self, proc: Path, address: str, *, with_gtt: bool) -> None:
        self._proc, self._address, self._with_gtt = proc, address, with_gtt
        self._files: dict[int, list[Path]] = {}
        self._everybody: dict[int, dict[object, float]] = {}
        self._own: dict[int, dict[object, float]] = {}
        self._own_read: tuple[float | None, float] = None, 0

    def look_for(self, pids: set[int] | None) -> None:
        if pids is None:
            self._everybody = {pid: self._read(files) for pid, files in self._all_files().items()}
            self._everybody = {pid: clients for pid, clients in self._everybody.items() if clients}
            self._own_read = None, 0
        elif (files := self._files | {pid: fdinfo_files(self._proc, pid) for pid in pids}) != self._files:
            self._files, self._own_read = files, (None, 0)

    def _all_files(self) -> dict[int, list[Path]]:
        pids = (int(path.name) for path in self._proc.glob("[0-9]*"))
        return {pid: fdinfo_files(self._proc, pid) for pid in pids}

    def _clients(self, files: list[Path]) -> dict[object, DrmClient]:
        clients: dict[object, DrmClient] = {}
        for file in files:
            with suppress(OSError):
                client = parse_fdinfo(file.read_text(errors="replace"))
                if client.address in (self._address, None):
                    clients[client.client_id or file] = client
        return clients

    def _read(self, files: list[Path]) -> dict[object, float]:
        return {
            key: mib
            for key, client in self._clients(files).items()
            if (mib := client.memory_mib if self._with_gtt else client.vram_mib)
        }

    def engines_s(self) -> float:
        """Returns the GPU's time so far for all the clients that this user may read."""
        files = [file for own in self._all_files().values() for file in own]
        return sum(client.engines_s for client in self._clients(files).values())

    def memory(self, device_mib: float | None) -> dict[int, float | None]:
        """Returns the memory by pid. While the device's total stands still, the job's has not moved either."""
        total, read_at = self._own_read
        if device_mib is None or device_mib != total or time.monotonic() - read_at > _FRESH_S:
            self._own_read = device_mib, time.monotonic()
            self._own = {pid: self._read(files) for pid, files in self._files.items()}
        memory: dict[int, float | None] = {}
        counted: set[object] = set()  # a duplicated or inherited descriptor is the same client
        for pid, clients in (self._everybody | self._own).items():
            if mib := sum(clients[key] for key in clients.keys() - counted):
                memory[pid] = mib
            counted |= clients.keys()
        return memory
