"""Finds lasting steps by reading a series as it grew, so that later points never move an earlier step."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from gpubench_ops.analysis.scale import RESOLUTION, Floats, Scale, median, without_gaps
from gpubench_ops.analysis.step_evidence import MEMORY, WANDER, is_step, still_differ

_IQR_IN_SD = 1.349  # the interquartile range of normal noise
_SHORTEST_LEVEL = 2  # one point cannot be told from an outlier
# The rest are tuned, on benchmarks/detection/detection_history.py.
_LONGEST_RUN = 32  # the most points that are tested as a new level at once
_LONGEST_DIP = 3  # an excursion this short that returns to the old level is not two steps
# The screen saves time. It scores each point against a window before it, and passes runs over a threshold.
_SCREEN_WINDOW = 64
_SCREEN_SCORE = 3.2
_SCREEN_BLOCK = 256  # points that are screened in one NumPy call
_SHORT_RUNS = 2  # the best of this many shortest runs is always tried too
_TOO_SHORT_TO_SCREEN = 10
_RUN_LENGTHS = np.arange(_SHORTEST_LEVEL, _LONGEST_RUN + 1)


def change_points(values: Iterable[float | None]) -> list[int]:
    """Returns the index of the first point after each lasting change, up or down.

    None, NaN and infinities are gaps: they are skipped, and indexes refer to `values` as given.
    A level needs at least two points, so one point alone is never a change.
    """
    kept, positions = without_gaps(values)
    return [int(positions[index]) for index in find_steps(Scale.of(kept).forward(kept))]


def find_steps(series: Floats, smallest: float = WANDER) -> list[int]:
    """Returns the change points of a series that has no gaps and is already on its `Scale`."""
    starts = [0]
    for _ in _read(series, starts, smallest):
        pass
    return _lasting_steps(series, starts)


def detections(
    series: Floats, smallest: float = WANDER, known: Iterable[Sequence[int]] = (), read: int = 0
) -> Iterator[tuple[int, int]]:
    """Yields each step as it showed, with the number of points read by then. A dip gives two.

    It can go on after `read` points, if those that it yielded for them are `known`.
    """
    starts = [0]
    for split, end in known:
        _note_step(series, starts, split, end)
    return _read(series, starts, smallest, read)


def _read(series: Floats, starts: list[int], smallest: float, read: int = 0) -> Iterator[tuple[int, int]]:
    while found := _next_step(series, starts, read, smallest):
        split, read = found
        _note_step(series, starts, split, read)
        yield found


def _note_step(series: Floats, starts: list[int], split: int, end: int) -> None:
    """Keeps `starts` up to date with the levels that are no dips."""
    if _ends_a_dip(series, starts, split, end):
        starts.pop()
    else:
        starts.append(split)


def residuals_of(series: Floats, starts: list[int]) -> Floats:
    """Returns each point less the median of its level, for the levels that begin at `starts`."""
    levels = [series[start:end] for start, end in pairwise([*starts, len(series)])]
    return np.concatenate([np.empty(0), *(level - median(level) for level in levels if len(level))])


def _next_step(series: Floats, starts: list[int], read: int, smallest: float) -> tuple[int, int] | None:
    """Finds the first step that shows after `read` points. Returns it, and the points read by then."""
    start = starts[-1]
    earlier = residuals_of(series[:start], starts[-MEMORY // _SHORTEST_LEVEL : -1])[-MEMORY:]
    level = series[start:]
    for guess, end in _candidates(level, read - start):
        split = _locate(level, guess, end)
        before, run = level[:split][-MEMORY:], level[split:end]
        if len(run) >= _SHORTEST_LEVEL and is_step(before, run, earlier, smallest):
            return start + split, start + end
    return None


def _candidates(level: Floats, read: int) -> Iterator[tuple[int, int]]:
    """Yields the (split, end) of each run that passes a cheap screen, in the order of their ends."""
    first = max(read + 1, 2 * _SHORTEST_LEVEL)
    for end in range(first, min(_TOO_SHORT_TO_SCREEN, len(level)) + 1):
        # The screen's running median soon follows a step this early, so try the largest jump.
        jumps = np.abs(np.diff(level[_SHORTEST_LEVEL - 1 : end - 1]))
        for guess in sorted({end - _SHORTEST_LEVEL, _SHORTEST_LEVEL + int(jumps.argmax())}):
            yield guess, end
    for block in range(max(first, _TOO_SHORT_TO_SCREEN + 1), len(level) + 1, _SCREEN_BLOCK):
        offset = max(block - _LONGEST_RUN - _SCREEN_WINDOW, 0)
        scores = _running_scores(level[offset : block + _SCREEN_BLOCK - 1])
        totals = np.concatenate([[0.0], scores.cumsum()])
        ends = np.arange(block - offset, len(totals))
        splits = np.maximum(ends[:, None] - _RUN_LENGTHS, _SHORTEST_LEVEL)
        strength = np.abs(totals[ends, None] - totals[splits]) / np.sqrt(_RUN_LENGTHS)
        for row in np.flatnonzero(strength.max(axis=1) > _SCREEN_SCORE):
            # A slight drift can make a long run look strongest while a sharp step hides at its end.
            for column in sorted({strength[row, :_SHORT_RUNS].argmax(), strength[row].argmax()}):
                if strength[row, column] > _SCREEN_SCORE:
                    yield offset + int(splits[row, column]), offset + int(ends[row])


def _running_scores(level: Floats) -> Floats:
    """Returns each point's clipped z-score against the median and quartiles of the points before it."""
    padded = np.concatenate([np.full(_SCREEN_WINDOW, np.inf), level])
    windows = np.sort(sliding_window_view(padded, _SCREEN_WINDOW)[1:-1], axis=1)
    rows = np.arange(len(windows))
    last = np.minimum(rows, _SCREEN_WINDOW - 1)
    middle = windows[rows, last // 2]
    noise = (windows[rows, last - last // 4] - windows[rows, last // 4]) / _IQR_IN_SD
    scores = np.clip((level[1:] - middle) / np.maximum(noise, RESOLUTION), -3.5, 3.5)
    return np.concatenate([[0.0], scores])


def _locate(level: Floats, guess: int, end: int) -> int:
    """Returns the split after which points lie nearer to the run's level than to the old one."""
    old, new = median(level[:guess][-MEMORY:]), median(level[guess:end])
    first = max(end - _LONGEST_RUN, _SHORTEST_LEVEL)
    window = level[first:end]
    # The small charge settles a tie, such as bad, good, bad, bad, in favour of the later split.
    gain = np.abs(window - old) - np.abs(window - new) - 0.1 * abs(new - old)
    return end - 1 - int(gain[::-1].cumsum().argmax())


def _ends_a_dip(series: Floats, starts: list[int], split: int, end: int) -> bool:
    """Tests whether the step at `split` only undoes a step that came just before it."""
    if len(starts) < 2 or split - starts[-1] > _LONGEST_DIP:
        return False
    old = median(series[starts[-2] : starts[-1]][-MEMORY:])
    dip, new = median(series[starts[-1] : split]), median(series[split:end])
    return abs(new - old) < abs(dip - old) / 3


def _lasting_steps(series: Floats, starts: list[int]) -> list[int]:
    """Returns the steps that later points have not explained away."""
    kept = [0]
    for split, end in pairwise([*starts[1:], len(series)]):
        if still_differ(series[kept[-1] : split][-MEMORY:], series[split:end][:MEMORY]):
            kept.append(split)
    return kept[1:]
