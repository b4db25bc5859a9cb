"""Finds the old nights whose pairs showed nothing, so that no later verdict has to weigh them again."""

import marshal

from gpubench_ops.analysis.verdict.bookmark import Bookmark, hash_of
from gpubench_ops.analysis.verdict.timeline import Timeline
from gpubench_ops.analysis.verdict.trials import MOST_PAIRS

_STRIDE = 20  # nights by which the mark moves on, so that most nights need only one hash


def calm_nights(timeline: Timeline, bookmark: Bookmark | None) -> tuple[frozenset[int], Bookmark | None]:
    """Returns their positions, and a bookmark. The latest nights are left out, since they teach the scatter."""
    count = (timeline.last - MOST_PAIRS) // _STRIDE * _STRIDE
    if count <= 0 or not timeline.evidence.pairs:
        return frozenset(), None
    if not (
        bookmark and bookmark["nights"] <= count and bookmark["hash"] == _hash(timeline, bookmark["nights"])
    ):
        bookmark = {"nights": 0, "others": []}
    if bookmark["nights"] < count:
        others = [index for index in range(bookmark["nights"], count) if not _is_calm(timeline, index)]
        bookmark = {"nights": count, "hash": _hash(timeline, count), "others": [*bookmark["others"], *others]}
    return frozenset(range(count)).difference(bookmark["others"]), bookmark


def _is_calm(timeline: Timeline, index: int) -> bool:
    trial = timeline.against_control(index)
    if not trial or timeline.trials.machines(trial.old, trial.new) != [trial.machine]:
        return False
    is_all_there_is = frozenset((trial.old, trial.new)) not in timeline.trials.with_steps_or_turns
    return is_all_there_is and trial.joins and trial.is_faint and not trial.is_spent


def _hash(timeline: Timeline, count: int) -> str:
    """Covers all that `_is_calm` reads for so many first nights. Keep the two in step."""
    builds = list(zip(timeline.controls[:count], timeline.builds, strict=False))
    pairs = timeline.trials.inputs([frozenset((old or "", new or "")) for old, new in builds])
    return hash_of(marshal.dumps((builds, [*timeline.machines[:count]], pairs), 2))
