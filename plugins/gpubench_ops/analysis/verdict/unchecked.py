"""Proves a change from the nights' own pairs, where no check has had time."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gpubench_ops.analysis.verdict.moves import PATIENCE, Code
from gpubench_ops.analysis.verdict.trials import Trial


def against_the_baseline(code: Code, index: int) -> Trial | None:
    """Returns a night's pairs. Those of a control from before the last step are held to the baseline instead."""
    own = code.timeline.against_control(index)
    if not (own and own.differences) or code.positions.get(own.old, index) >= code.floor:
        return own if own and own.differences else None
    link, best = (code.timeline.trials.of(own.old, code.baseline or "", on) for on in (own.machine, None))
    is_known = len(link.differences) > 1 or (
        link.differences and abs(link.size - best.size) < 2 * link.sought
    )
    return replace(own.less(link.size), old=link.new) if is_known else None


def with_later_nights(code: Code, index: int) -> Iterator[Trial]:
    """Yields a changed night's pairs with those of more and more later nights: a proof where no check has time."""
    first = against_the_baseline(code, index)
    if not first or abs(first.size) < first.sought / 2 or first.old == first.new:
        return
    yield (pooled := first)
    for later in range(index + 1, min(index + PATIENCE, code.timeline.last) + 1):
        own = against_the_baseline(code, later)
        if own and (own.old, own.machine) == (first.old, first.machine) and own.new != first.new:
            # A further step the same way bears this one out too, but must not add to it.
            is_further = (own.size - first.size) * math.copysign(1, first.size) > 2 * first.sought
            if own.size / first.size < 0.5 or (is_further and len(first.differences) < 2):
                return
            pairs = own.less(own.size - first.size).pairs if is_further else own.pairs
            yield (pooled := replace(pooled, pairs=pooled.pairs + pairs, step=None))
