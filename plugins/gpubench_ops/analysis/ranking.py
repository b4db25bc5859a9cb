"""Which of several rivals is best, and which cannot be told from the best."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gpubench_ops.analysis.change import change_between
from gpubench_ops.analysis.noise import Noise
from gpubench_ops.records import Metric
from gpubench_ops.records.change import Observation

Rank = Literal["best", "tie", "behind"]


class Standing(NamedTuple):
    rank: Rank
    gap_pct: float | None = None  # against the leader


def standings(rivals: Sequence[tuple[Observation, Noise]], metric: Metric) -> list[Standing]:
    """Ranks rivals, given best first. One ties with the leader unless it, or a better one, is worse."""
    (leader, leader_noise), found, behind = rivals[0], [], False
    for rival, noise in rivals[1:]:
        change = change_between([leader], [rival], metric, "unpaired", noise=(leader_noise, noise))
        behind = behind or change.outcome == "worse"
        found.append(Standing("behind" if behind else "tie", change.change_pct))
    return [Standing("tie" if found and found[0].rank == "tie" else "best"), *found]
