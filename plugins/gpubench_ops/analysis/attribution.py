"""Names the cause of a change, from the fingerprint fields and the kernel times that differ."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from gpubench_ops.analysis.scale import percent_change
from gpubench_ops.records.commits import same_commit

Cause = Literal["code", "driver", "environment", "host", "unknown"]

_FIELDS: dict[Cause, tuple[str, ...]] = {
    "code": ("build",),
    "driver": ("driver",),
    "environment": ("image", "toolchain", "build_options", "variables", "capabilities", "model_hash"),
    "host": (
        "kernel",
        "kernel_options",
        "os",
        "cpu",
        "cpu_governor",
        "ram_gib",
        "gpu_name",
        "power_limit_w",
        "max_clock_mhz",
        "performance_level",
    ),
}
_CAUSE_OF_FIELD = {name: cause for cause, names in _FIELDS.items() for name in names}
# When the key changed, changes in these fields are its effects and not rival causes.
_SIDE_EFFECTS = {"driver": {"gpu_name", "capabilities"}, "image": {"build"}}


def changed_fields(
    old: Mapping[str, str | None], new: Mapping[str, str | None]
) -> dict[str, tuple[str, str]]:
    """Returns each field that differs, with its old and new value. Unknown on either side is no change."""
    return {
        name: (before, after)
        for name in sorted(old)
        if (before := old[name]) is not None
        and (after := new.get(name)) is not None
        and not _same(name, before, after)
    }


def _same(name: str, old: str, new: str) -> bool:
    return same_commit(old, new) if name == "build" else old == new


def cause_of(changed: Iterable[str], *, code_cleared: bool = False) -> Cause:
    """Returns the one cause that the changed fields point to, or "unknown" for none or several.

    `code_cleared` says that the old build, run again today, is as slow as the new one. A user's own field
    belongs to no cause, so it is a rival to all of them.
    """
    fields = set(changed)
    for name in fields & _SIDE_EFFECTS.keys():
        fields -= _SIDE_EFFECTS[name]
    if code_cleared:
        fields.discard("build")
    causes = {_CAUSE_OF_FIELD.get(name, "unknown") for name in fields}
    return causes.pop() if len(causes) == 1 else "unknown"


@dataclass(frozen=True)
class SlowedKernel:
    name: str
    old: float
    new: float
    change_pct: float | None  # None for a kernel that did not run before
    share_pct: float  # of all the time that kernels gained


def slowed_kernels(
    old: Mapping[str, float], new: Mapping[str, float], *, min_change_pct: float = 5.0
) -> list[SlowedKernel]:
    """Returns the kernels whose total time rose, most added time first.

    Those that added under 0.5% of the old profile's time are left out, since tiny kernels are noisy and
    explain nothing. That limit and the default `min_change_pct` are round numbers that only shorten the list.
    Without an old profile there is nothing to compare.
    """
    total = sum(time for time in old.values() if math.isfinite(time))
    gains = {name: time - old.get(name, 0.0) for name, time in new.items()}
    gains = {name: gain for name, gain in gains.items() if 0 < gain < math.inf}
    gained, slowed = sum(gains.values()), []
    for name in sorted(gains, key=lambda name: (-gains[name], name)):
        before = old.get(name, 0.0)
        change = percent_change(before, new[name]) if before else None
        if total and gains[name] >= 0.005 * total and (change is None or change >= min_change_pct):
            slowed.append(SlowedKernel(name, before, new[name], change, 100 * gains[name] / gained))
    return slowed
