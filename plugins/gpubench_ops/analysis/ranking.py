"""Which of several rivals is best, and which cannot be told from the best."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gpubench_ops.analysis.change import change_between
from gpubench_ops.analysis.noise import Noise
from gpubench_ops.records import Metric
from gpubench_ops.records.change import Observation

# The first `leads` where it is not shown to be better than the second. Neither is thereby shown to be equal.
Rank = Literal["best", "leads", "not separated", "behind"]


class Standing(NamedTuple):
    rank: Rank
    gap_pct: float | None = None  # against the leader


def standings(rivals: Sequence[tuple[Observation, Noise]], metric: Metric) -> list[Standing]:
    """Ranks rivals, given best first. One is behind once it, or a better one, is shown to be worse."""
    (leader, leader_noise), found, behind = rivals[0], [], False
    for rival, noise in rivals[1:]:
        change = change_between([leader], [rival], metric, "unpaired", noise=(leader_noise, noise))
        behind = behind or change.outcome == "worse"
        found.append(Standing("behind" if behind else "not separated", change.change_pct))
    return [Standing("leads" if found and found[0].rank != "behind" else "best"), *found]
