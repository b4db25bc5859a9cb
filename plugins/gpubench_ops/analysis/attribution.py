"""Names the cause of a change, from the fingerprint fields that differ."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from gpubench_ops.records import content_id
from gpubench_ops.records.commits import same_commit
from gpubench_ops.records.hidden import may_be_equal

Cause = Literal["code", "driver", "environment", "host", "unknown"]

_FIELDS: dict[Cause, tuple[str, ...]] = {
    "code": ("build",),
    "driver": ("driver",),
    "environment": (
        "image",
        "libraries",
        "toolchain",
        "build_options",
        "variables",
        "capabilities",
        "model_hash",
        "integer_dot",
        "llama_settings",
    ),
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
        "gtt_gib",
        *(f"firmware_{block}" for block in ("imu", "mec", "mes", "rlc", "sdma", "smc")),
    ),
}
_CAUSE_OF_FIELD = {name: cause for cause, names in _FIELDS.items() for name in names}
# When the key changed, changes in these fields are its effects and not rival causes.
_SIDE_EFFECTS = {"driver": {"gpu_name", "capabilities", "integer_dot", "libraries"}, "image": {"build"}}
_NAMES_THE_CAUSE = {"driver": {"driver"}, "environment": {"image"}}


def is_known_field(name: str) -> bool:
    return name in _CAUSE_OF_FIELD


def is_apart_from_the_build(name: str) -> bool:
    """Tells whether a field is the same for any two builds that run side by side."""
    return name == "variables" or _CAUSE_OF_FIELD.get(name) in ("driver", "host")


def changed_fields(
    old: Mapping[str, str | None], new: Mapping[str, str | None]
) -> dict[str, tuple[str, str]]:
    """Returns each field that differs, with its old and new value. Unknown on either side is no change."""
    return {
        name: (before, after)
        for name in sorted(old)
        if (before := old[name]) is not None
        and (after := new.get(name)) is not None
        and before != after
        and not _same(name, before, after)
    }


def _same(name: str, old: str, new: str) -> bool:
    return same_commit(old, new) if name == "build" else may_be_equal(old, new)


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


def cause_signature(
    kind: str, status: str | None, cause: str, changed: Mapping[str, Sequence[str]], host: str
) -> str:
    """Names a cause other than the code by its new values. Series take turns, so their old ones may differ."""
    new = {name: values[1] for name, values in changed.items() if name != "build"}
    telling = _NAMES_THE_CAUSE.get(cause, set()) & new.keys()
    named = {name: new[name] for name in telling or new}
    return content_id(kind, status, cause, named, None if cause == "driver" else host)
