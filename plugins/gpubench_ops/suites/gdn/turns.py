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
from gpubench_ops.runner.server_session import NO_SAVING, Session, launched, where_listed
from gpubench_ops.runner.suite import Resident, Turn
from gpubench_ops.runner.turns import keeps_the_cpu_busy

_GENERATED = 16  # tokens a turn: a host's speed drifts within a second
_ONE_GRAPH = 256  # llama.cpp pads the cache to this, so up to here every token is the same work
# With these, two servers would not run as one llama-bench does.
_NOT_SHARED = {"rpc", "fit_target", "fit_min_ctx", "embeddings"}
_STRIDE = 61  # between the starts of two prompts


def _has_equivalent(point: Point) -> bool:
    if point.metric != TOKENS_PER_S.name or not point.params.keys() <= SETTINGS.keys() - _NOT_SHARED:
        return False
    prompt, generated, depth = bench_test_sizes(point.test)
    return not (prompt and (generated or depth)) and generated <= _ONE_GRAPH


def _deepest(depth: int) -> int:
    """A recurrent model cannot go back, so each turn at a depth goes on from the last, as far as this."""
    return depth + max(depth // 8, _ONE_GRAPH - 2 * _GENERATED)


def groups_of(points: Sequence[Point]) -> list[list[Point]]:
    """Prompts are seldom noisy enough to pay for servers of their own, so they only join generation's."""
    groups = defaultdict(list)
    for point in filter(_has_equivalent, points):
        groups[frozenset(point.params.items())].append(point)
    return [group for group in groups.values() if any(bench_test_sizes(p.test)[1] for p in group)]


@contextmanager
def resident(job: Job, bench: Bench) -> Iterator[Resident]:
    sizes = (bench_test_sizes(point.test) for point in job.points)
    longest = max(_deepest(depth) if depth else prompt for prompt, _, depth in sizes)
    params: dict[str, Scalar] = {
        "context": padded(longest + _ONE_GRAPH),
        "parallel": 1,
        "kv_unified": 1,
        **where_listed(bench, NO_SAVING),  # which takes time that llama-bench does not spend
        **({} if keeps_the_cpu_busy(job) else {"n_threads": 1}),
        **job.points[0].params,
    }
    with launched(bench, LlamaRuns(bench), params, (), "server, in turns", sampled=False) as loaded:
        yield lambda: _turn_at(loaded())


def _turn_at(session: Session) -> Turn:
    (text,) = session.ask([partial(session.client.tokenize, passage(None, 1), at_start=False)])
    # Some builds refuse to send an answer that holds half a character, as any model's may where it is cut off.
    (words,) = session.ask([partial(session.client.whole_tokens, passage(None, 1))])
    taken, said = Counter[Point](), dict[int, list[int]]()

    def at_depth(depth: int, generated: int) -> float:
        if not 0 < len(said.get(depth, ())) <= _deepest(depth):
            said[depth] = [text[at % len(text)] for at in range(depth)]
        ((tokens, seconds),) = session.ask(
            [partial(session.client.extend, said[depth], 1 + generated, words)]
        )
        said[depth] += tokens
        return generated / seconds

    def turn(point: Point) -> dict[Point, float]:
        size, generated, depth = bench_test_sizes(point.test)
        generated, start = min(generated, _GENERATED), _STRIDE * taken[point]
        if depth:
            return {point: at_depth(depth, generated)}
        taken[point] += 1
        prompt = [text[at % len(text)] for at in range(start, start + (size or 1))]
        ((prompt_s, generation_s),) = session.ask(
            [partial(session.client.seconds, prompt, 1 + generated, words)]
        )
        return {point: size / prompt_s if size else generated / generation_s}

    return turn
