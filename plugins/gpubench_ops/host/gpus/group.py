"""Several GPUs that one job uses, read as one."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from gpubench_ops.host.gpus.device import GpuDevice, Identity


def _joined(values: Sequence[str | None]) -> str | None:
    return " + ".join(dict.fromkeys(filter(None, values))) or None


class GpuGroup(GpuDevice):
    """A sum is unreadable if one of its parts is."""

    def __init__(self, members: Sequence[GpuDevice]) -> None:
        self._members = tuple(members)
        self.source = str(_joined([member.source for member in members]))
        self.identity = Identity(
            "+".join(member.identity.address for member in members),
            " + ".join(member.identity.name for member in members),
            str(_joined([member.identity.vendor for member in members])),
        )
        self.lists_host_pids = any(member.lists_host_pids for member in members)
        self.may_list_too_little = any(member.may_list_too_little for member in members)
        self.power_includes_cpu = any(member.power_includes_cpu for member in members)
        self.shares_host_memory = all(member.shares_host_memory for member in members)

    @property
    def members(self) -> tuple[GpuDevice, ...]:
        return self._members

    def used_mib(self) -> float:
        return sum(member.used_mib() for member in self.members)

    def total_mib(self) -> float:
        return sum(member.total_mib() for member in self.members)

    def processes(self) -> dict[int, float | None]:
        parts: dict[int, list[float | None]] = defaultdict(list)
        for member in self.members:
            for pid, mib in member.processes().items():
                parts[pid].append(mib)
        return {pid: None if None in mibs else sum(filter(None, mibs)) for pid, mibs in parts.items()}

    def look_for_processes(self, pids: set[int] | None) -> None:
        for member in self.members:
            member.look_for_processes(pids)

    def restrict_to(self, render_nodes: Collection[str]) -> None:
        for member in self.members:
            member.restrict_to(render_nodes)

    def power_w(self) -> float:
        return sum(member.power_w() for member in self.members)

    def energy_j(self) -> float:
        return sum(member.energy_j() for member in self.members)

    def temperature_c(self) -> float:
        return max(member.temperature_c() for member in self.members)

    def clock_mhz(self) -> float:
        return min(member.clock_mhz() for member in self.members)

    def throttling(self) -> set[str]:
        return {reason for member in self.members for reason in member.throttling()}

    def fingerprint(self) -> dict[str, str | None]:
        each = [member.fingerprint() for member in self.members]
        fields = {name: _joined([one.get(name) for one in each]) for own in each for name in own}
        return fields | {"gpu_name": self.identity.name}

    def selecting_variables(self) -> dict[str, str]:
        each = [member.selecting_variables() for member in self.members]
        return {name: ",".join(one[name] for one in each if name in one) for own in each for name in own}
