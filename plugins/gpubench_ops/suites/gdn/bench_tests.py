"""A job's llama-bench tests, and which of them share a process, since loading a model is slow."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpubench_ops.host.supervisor import Finished
from gpubench_ops.llama.logs.bench_row import bench_test_sizes
from gpubench_ops.llama.logs.vulkan_timings import KernelTime
from gpubench_ops.llama.settings import DEFAULT_BATCH
from gpubench_ops.records import GPU_US, KERNEL_US, TOKENS_PER_S, Point, Scalar
from gpubench_ops.records.metric import SHARED_METRICS

_PROFILED = (KERNEL_US.name, GPU_US.name)
MEASURED_ONCE = {metric.name for metric in SHARED_METRICS if metric.repeats_exactly}


@dataclass
class BenchTest:
    """One llama-bench test, and the points that are read off it."""

    test: str
    params: dict[str, Scalar]
    profiled: bool
    points: list[Point] = field(default_factory=list)
    speeds: list[Sequence[float]] = field(default_factory=list)  # by process, then by repetition
    profiles: list[Sequence[dict[str, KernelTime]]] = field(default_factory=list)  # the same
    runs: list[int] = field(default_factory=list)
    failure: Finished | None = None

    @property
    def ubatch(self) -> int:
        return int(self.params["n_ubatch"])

    @property
    def depth(self) -> int:
        return bench_test_sizes(self.test)[2]


def bench_tests_of(points: Sequence[Point]) -> list[BenchTest]:
    bench_tests: dict[tuple[str, bool], BenchTest] = {}
    for point in points:
        profiled = point.metric in _PROFILED
        bench_test = bench_tests.setdefault(
            (point.label, profiled), BenchTest(point.test, point.params, profiled)
        )
        bench_test.points.append(point)
    return list(bench_tests.values())


def processes_of(bench_tests: Sequence[BenchTest], *, first: bool) -> list[list[BenchTest]]:
    """Groups one repeat's tests into processes, the profiled one first.

    A test whose peak memory is wanted runs alone. What repeats exactly is wanted only in the `first` repeat.
    """
    alone: list[list[BenchTest]] = []
    shared: dict[object, list[BenchTest]] = defaultdict(list)
    for bench_test in bench_tests:
        metrics = {point.metric for point in bench_test.points} - (set() if first else MEASURED_ONCE)
        if metrics - {TOKENS_PER_S.name, *_PROFILED}:
            alone.append([bench_test])
        elif metrics:
            shared[bench_test.profiled, str(bench_test.params), bench_test.depth].append(bench_test)
    processes = sorted([*_swept(list(shared.values())), *alone], key=lambda process: not process[0].profiled)
    # In llama-bench's own order, so that the first test without a row is the one that failed.
    return [sorted(process, key=lambda bench_test: bench_test.test.startswith("tg")) for process in processes]


def _swept(processes: Sequence[list[BenchTest]]) -> list[list[BenchTest]]:
    """Joins the processes that run one and the same test at different ubatches."""
    joined: dict[object, list[BenchTest]] = defaultdict(list)
    for number, process in enumerate(processes):
        bench_test = process[0]
        # A larger ubatch needs a larger batch, which would apply to the others too.
        can_join = len(process) == 1 and not bench_test.profiled and bench_test.ubatch <= DEFAULT_BATCH
        joined[(bench_test.test, str(bench_test.params | {"n_ubatch": 0})) if can_join else number] += process
    return list(joined.values())
