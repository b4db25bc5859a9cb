"""llama-bench's tests as short requests to a llama-server that stays loaded."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from gpubench_ops.llama.logs.bench_row import bench_test_sizes
from gpubench_ops.llama.memory_sizes import padded
from gpubench_ops.llama.settings import SETTINGS
from gpubench_ops.records import TOKENS_PER_S, Job, Point, Scalar
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.llama_runs import LlamaRuns
from gpubench_ops.runner.passage import passage
from gpubench_ops.runner.server_session import Session, launched
from gpubench_ops.runner.suite import Resident, Turn
from gpubench_ops.runner.turns import keeps_the_cpu_busy

_GENERATED = 16  # tokens a turn: a host's speed drifts within a second
_ONE_GRAPH = 256  # llama.cpp pads the cache to this, so up to here every token is the same work
# With these, two servers would not run as one llama-bench does.
_NOT_SHARED = {"rpc", "fit_target", "fit_min_ctx", "embeddings"}
# Saving a prompt's state takes time that llama-bench does not spend.
_NO_SAVING = {"cache_ram": "--cache-ram", "ctx_checkpoints": "--ctx-checkpoints"}
_STRIDE = 61  # between the starts of two prompts


def _has_equivalent(point: Point) -> bool:
    if point.metric != TOKENS_PER_S.name or not point.params.keys() <= SETTINGS.keys() - _NOT_SHARED:
        return False
    prompt, generated, depth = bench_test_sizes(point.test)
    return not depth and not (prompt and generated) and generated <= _ONE_GRAPH


def groups_of(points: Sequence[Point]) -> list[list[Point]]:
    """Prompts alone gain nothing from turns, so they only join a server that generation needs."""
    groups = defaultdict(list)
    for point in filter(_has_equivalent, points):
        groups[frozenset(point.params.items())].append(point)
    return [group for group in groups.values() if any(bench_test_sizes(p.test)[1] for p in group)]


@contextmanager
def resident(job: Job, bench: Bench) -> Iterator[Resident]:
    longest = max(bench_test_sizes(point.test)[0] for point in job.points)
    usage = bench.llama.help(bench.llama.program("llama-server"))
    params: dict[str, Scalar] = {
        "context": padded(longest + _ONE_GRAPH),
        "parallel": 1,
        "kv_unified": 1,
        **{name: 0 for name, flag in _NO_SAVING.items() if flag in usage},
        **({} if keeps_the_cpu_busy(job) else {"n_threads": 1}),
        **job.points[0].params,
    }
    with launched(bench, LlamaRuns(bench), params, (), "server, in turns", sampled=False) as loaded:
        yield lambda: _turn_at(loaded())


def _turn_at(session: Session) -> Turn:
    (text,) = session.ask([partial(session.client.tokenize, passage(None, 1), at_start=False)])
    taken = Counter[Point]()

    def turn(point: Point) -> dict[Point, float]:
        size, generated, _ = bench_test_sizes(point.test)
        generated, start = min(generated, _GENERATED), _STRIDE * taken[point]
        taken[point] += 1
        prompt = [text[at % len(text)] for at in range(start, start + (size or 1))]
        ((prompt_s, generation_s),) = session.ask([partial(session.client.seconds, prompt, 1 + generated)])
        return {point: size / prompt_s if size else generated / generation_s}

    return turn
