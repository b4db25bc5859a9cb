"""Kernel times from the Vulkan backend's GGML_VK_PERF_LOGGER."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpubench_ops.host.capped_log import is_capped
from gpubench_ops.llama.logs.bench_row import bench_test_sizes
from gpubench_ops.llama.logs.text import decimal, plain, plain_lines

_NUMBER = r"\d+(?:[.,]\d+)?(?:e[+-]?\d+)?"
# The first version wrote "ms" after values in microseconds.
_TIMING = re.compile(
    rf"(?P<op>[A-Z].*): (?P<calls>\d+) x (?P<mean>{_NUMBER}) [um]s"
    rf"(?: = (?P<total>{_NUMBER}) us)?(?: \([^()]*\))?"
)
_BLOCK = "Vulkan Timings:"
_TOTAL = re.compile(rf"^Total time: ({_NUMBER}) us", re.MULTILINE)
_TOTAL_TOLERANCE = 1e-4  # every number is printed with six digits
_TEST_START = re.compile(r"llama-bench: benchmark (\d+)/\d+: starting")
_REPETITION = re.compile(r"llama-bench: benchmark \d+/\d+: (?:prompt|generation) run \d+/\d+")
# Rows go to stdout, so in the log of both streams one can land in the middle of a line.
_ROW = re.compile(r'\{\s*"build_commit".*\}\n')

PROFILING_VARIABLES = {"GGML_VK_PERF_LOGGER": "1", "GGML_VK_PERF_LOGGER_FREQUENCY": "1"}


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
    for line in plain_lines(text.partition(_BLOCK)[2]):
        if (match := _TIMING.fullmatch(line.strip())) and (calls := int(match["calls"])):
            time_us = decimal(match["total"]) if match["total"] else calls * decimal(match["mean"])
            kernels[match["op"]] = kernels.get(match["op"], KernelTime(0, 0.0)) + KernelTime(calls, time_us)
    return kernels


def op_time(kernels: Mapping[str, KernelTime], op: str) -> KernelTime | None:
    """One op's time over all its shapes and fusions. A fusion's name comes before that of its first op."""
    times = [time for name, time in kernels.items() if op in re.split(r"[\s(,]+", name)]
    return sum(times[1:], times[0]) if times else None


def total_us(kernels: Mapping[str, KernelTime]) -> float:
    return sum(time.total_us for time in kernels.values())


def repetition_times(
    text: str, tests: Sequence[str], repetitions: int
) -> dict[str, list[dict[str, KernelTime]]]:
    """Returns the kernel times of each repetition, by test, from the log of `llama-bench --progress`.

    `tests` are prompts or generations at depth 0, in the order they ran. Their warm-up graphs do not count.
    A test is left out unless all of its graphs are whole in the log.
    """
    _, *parts = _TEST_START.split(_ROW.sub("", plain(text)))
    sections = dict(zip(map(int, parts[::2]), parts[1::2], strict=True))
    has_totals = bool(_TOTAL.search(text))  # older builds print none
    times = {}
    for number, test in enumerate(tests, 1):
        section = sections.get(number, "")
        _, *runs = _REPETITION.split(section)
        blocks = [run.split(_BLOCK)[1:] for run in runs]
        if len(runs) != repetitions or is_capped(section) or not _all_graphs(blocks, test):
            continue
        if all(_is_whole(block, has_totals) for run in blocks for block in run):
            times[test] = [kernel_times(run) for run in runs]
    return times


def _all_graphs(blocks: Sequence[Sequence[str]], test: str) -> bool:
    """Tells whether every repetition has as many blocks as the others, and each generated token its share."""
    count, *others = {len(run) for run in blocks}
    return count > 0 and not others and count % (bench_test_sizes(test)[1] or 1) == 0


def _is_whole(block: str, has_total: bool) -> bool:
    found_us = total_us(kernel_times(_BLOCK + block))
    if stated := _TOTAL.search(block):
        return found_us > 0 and math.isclose(found_us, decimal(stated[1]), rel_tol=_TOTAL_TOLERANCE)
    return found_us > 0 and not has_total
