"""Finds the kernels that slowed, in pairs of profiles."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpubench_ops.analysis.change import change_between
from gpubench_ops.records import KERNEL_US
from gpubench_ops.records.change import Change, Observation

Profile = Mapping[str, float]

# Kernels that added less than this share of the old profile's time explain nothing. It only shortens the list.
_SMALLEST_SHARE = 0.002
# The builds are already proven to differ, so a kernel needs only the usual 95%, shared among those that could be named.
_ALPHA = 0.05


class SlowedKernel(NamedTuple):
    name: str
    added_us: float
    change: Change | None  # None for a kernel that the old build did not run


def slowed_kernels(pairs: Sequence[tuple[Profile, Profile]]) -> list[SlowedKernel]:
    """Returns the kernels that are shown to take longer, most added time first."""
    if len(pairs) < 2:
        return []
    floor = _SMALLEST_SHARE * sum(pairs[0][0].values())
    names = set.intersection(*(set(new) for _, new in pairs))
    added = {name: min(new[name] - old.get(name, 0) for old, new in pairs) for name in names}
    candidates = sorted((name for name in names if added[name] > floor), key=lambda name: -added[name])
    # A profile keeps only its slowest kernels, so one that is absent may have taken as long as the last of them.
    unseen = max(min(old.values()) for old, _ in pairs)
    # A fused or renamed kernel only takes over the work of others, so a new one must cost more than those saved.
    saved = sum(
        max(0, min(old.get(name, 0) - new.get(name, 0) for old, new in pairs)) for name in pairs[0][0]
    )
    slowed = []
    for name in candidates:
        if all(name in old for old, _ in pairs):
            old, new = ([Observation(pair[side][name]) for pair in pairs] for side in (0, 1))
            change = change_between(old, new, KERNEL_US, "adjacent pairs", alpha=_ALPHA / len(candidates))
            slowed += [SlowedKernel(name, added[name], change)] * (change.outcome == "worse")
        elif not any(name in old for old, _ in pairs) and added[name] - saved > max(2 * unseen, floor):
            slowed.append(SlowedKernel(name, added[name] - saved, None))
    return sorted(slowed, key=lambda kernel: -kernel.added_us)
