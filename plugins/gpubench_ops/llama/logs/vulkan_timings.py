"""Kernel times from the Vulkan backend's GGML_VK_PERF_LOGGER."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from gpubench_ops.llama.logs.text import decimal, plain_lines

_NUMBER = r"\d+(?:[.,]\d+)?(?:e[+-]?\d+)?"
# The first version wrote "ms" after values in microseconds.
_TIMING = re.compile(
    rf"(?P<op>[A-Z].*): (?P<calls>\d+) x (?P<mean>{_NUMBER}) [um]s"
    rf"(?: = (?P<total>{_NUMBER}) us)?(?: \([^()]*\))?"
)


@dataclass(frozen=True)
class KernelTime:
    calls: int
    total_us: float

    @property
    def mean_us(self) -> float:
        return self.total_us / self.calls

    def __add__(self, other: "KernelTime") -> "KernelTime":
        return KernelTime(self.calls + other.calls, self.total_us + other.total_us)


def kernel_times(text: str) -> dict[str, KernelTime]:
    """Each op's time over all blocks of the log, warm-up included, by its full name."""
    kernels: dict[str, KernelTime] = {}
    for line in plain_lines(text.partition("Vulkan Timings:")[2]):
        if (match := _TIMING.fullmatch(line.strip())) and (calls := int(match["calls"])):
            total_us = decimal(match["total"]) if match["total"] else calls * decimal(match["mean"])
            kernels[match["op"]] = kernels.get(match["op"], KernelTime(0, 0.0)) + KernelTime(calls, total_us)
    return kernels


def op_time(kernels: Mapping[str, KernelTime], op: str) -> KernelTime | None:
    """One op's time over all its shapes and fusions. A fusion's name comes before that of its first op."""
    times = [time for name, time in kernels.items() if op in re.split(r"[\s(,]+", name)]
    return sum(times[1:], times[0]) if times else None
