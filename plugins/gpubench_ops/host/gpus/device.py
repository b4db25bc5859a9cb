"""What a telemetry source tells about one GPU. Sources only read: nothing here changes a setting.

A source raises Unreadable for a reading that it lacks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeVar

from gpubench_ops.host.machine import host_room_mib

MIB = 2**20
T = TypeVar("T")


class Unreadable(Exception):
    """This GPU, driver or user cannot give the value. The message says why."""


class GpuLost(Unreadable):
    """The driver says that the GPU has fallen off the bus, or needs a reset."""


def if_readable(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except Unreadable:
        return None


@dataclass(frozen=True)
class Identity:
    address: str  # PCI, as 0000:c1:00.0; the lock's key
    name: str
    vendor: str
    uuid: str | None = None


class GpuDevice(ABC):
    """Every reading may raise Unreadable."""

    source: str
    identity: Identity
    lists_host_pids = False  # even when gpubench itself runs in a container
    may_list_too_little = False  # a process may hold memory that its figure lacks
    shares_host_memory = False  # then too large a run is not refused: the kernel kills a process
    power_includes_cpu = False

    @property
    def members(self) -> "tuple[GpuDevice, ...]":
        """The physical GPUs that it stands for."""
        return (self,)

    @abstractmethod
    def used_mib(self) -> float: ...

    @abstractmethod
    def total_mib(self) -> float: ...

    @abstractmethod
    def processes(self) -> dict[int, float | None]:
        """Memory by pid. Called every millisecond."""

    def look_for_processes(self, pids: set[int] | None) -> None:
        """Lets a source whose list is costly refresh it, for these pids or for all."""
        return

    def busy_pct(self) -> float:
        raise Unreadable("the driver does not say how busy the GPU is")

    def only_seems_busy(self) -> bool:
        """Tells whether a high `busy_pct` is a known fault of the driver's, with no work behind it. May be slow."""
        return False

    def room_mib(self) -> float:
        """Returns what a new process can take before the host runs out, where the GPU shares its memory."""
        return host_room_mib()

    def restrict_to(self, render_nodes: Collection[str]) -> None:
        """Tells a source that numbers its GPUs which of them the job's place can open."""
        return

    @abstractmethod
    def power_w(self) -> float: ...

    @abstractmethod
    def energy_j(self) -> float:
        """A counter, which may be slow to read."""

    @abstractmethod
    def temperature_c(self) -> float: ...

    @abstractmethod
    def clock_mhz(self) -> float: ...

    @abstractmethod
    def throttling(self) -> set[str]: ...

    @abstractmethod
    def fingerprint(self) -> dict[str, str | None]:
        """Its fields of a Fingerprint."""

    @abstractmethod
    def selecting_variables(self) -> dict[str, str]:
        """The variables that make CUDA or HIP see this GPU alone."""
