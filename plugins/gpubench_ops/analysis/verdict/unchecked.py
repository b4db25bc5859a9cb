"""Proves a change from the nights' own pairs, where no check has had time."""

import math
from collections.abc import Iterator
from dataclasses import replace

from gpubench_ops.analysis.scale import worse_sign
from gpubench_ops.analysis.verdict.moves import PATIENCE, Code
from gpubench_ops.analysis.verdict.trials import Trial
from gpubench_ops.records.history import BuildPair


def _scaled(trial: Trial, factor: float) -> tuple[BuildPair, ...]:
    """Returns a trial's pairs as if its old build had been so many times as large."""
    return tuple(
        p._replace(old=p.old._replace(value=p.old.value and p.old.value * factor)) for p in trial.pairs
    )


def _factor(trial: Trial) -> float:
    return math.exp(worse_sign(trial.metric.better) * trial.size)


def against_the_baseline(code: Code, index: int) -> Trial | None:
    """Returns a night's pairs. Those of a control from before the last step are held to the baseline instead."""
    own = code.timeline.against_control(index)
    if not (own and own.differences) or code.positions.get(own.old, index) >= code.floor:
        return own if own and own.differences else None
    link = code.timeline.trials.of(own.old, code.baseline or "", own.machine)
    return (
        replace(own, old=link.new, pairs=_scaled(own, _factor(link)), step=None) if link.differences else None
    )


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
            pairs = _scaled(own, _factor(own) / _factor(first)) if is_further else own.pairs
            yield (pooled := replace(pooled, pairs=pooled.pairs + pairs, step=None))
