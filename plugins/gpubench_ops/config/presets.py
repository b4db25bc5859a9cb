"""The `presets` section of gpubench.yaml: llama.cpp settings, and the cases that run under them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator

from gpubench_ops.llama.settings import naming_settings, parse_setting
from gpubench_ops.records import Environment, Record, Scalar
from gpubench_ops.records.patterns import matches

# Each is a job for every model and environment that it matches, so this is already many nights' work.
MOST_COMBINATIONS = 256

Axes = dict[str, tuple[Scalar, ...]]


def _as_lists(flags: object) -> object:
    if not isinstance(flags, dict):
        return flags
    # A key with no value is a switch that is on, as on a command line.
    return {
        flag: ["true"] if values == {} else values if isinstance(values, list | tuple) else [values]
        for flag, values in flags.items()
    }


def parse_axes(flags: Mapping[str, Iterable[Scalar]]) -> Axes:
    """Returns each flag's values under its setting's name. Raises ValueError."""
    axes: Axes = {}
    for flag, values in flags.items():
        parsed = [parse_setting(flag, str(value)) for value in values]
        if not parsed:
            raise ValueError(f"{flag} has an empty list of values")
        if parsed[0][0] in axes:
            raise ValueError(f"{flag} sets {parsed[0][0]}, which another of these flags has set")
        axes[parsed[0][0]] = tuple(dict.fromkeys(value for _, value in parsed))
    return axes


class Preset(Record):
    models: tuple[str, ...] = ("*",)
    environments: tuple[str, ...] = ("*",)
    suites: tuple[str, ...] = ("*",)
    flags: Annotated[Axes, BeforeValidator(_as_lists), AfterValidator(parse_axes)] = {}

    @property
    def count(self) -> int:
        return math.prod(map(len, self.flags.values()))

    def combinations(self) -> list[dict[str, Scalar]]:
        return [
            naming_settings(dict(zip(self.flags, values, strict=True)))
            for values in product(*self.flags.values())
        ]

    def applies_to(self, suite: str, environment: Environment, model_names: Sequence[str]) -> bool:
        return (
            matches(self.suites, suite)
            and matches(self.environments, environment.name, environment.label)
            and matches(self.models, *model_names)
        )


def within_the_limit(presets: dict[str, Preset]) -> dict[str, Preset]:
    """Returns the presets, or raises ValueError if their axes multiply too far."""
    if (count := sum(preset.count for preset in presets.values())) > MOST_COMBINATIONS:
        name, largest = max(presets.items(), key=lambda entry: entry[1].count)
        sizes = " x ".join(str(len(values)) for values in largest.flags.values())
        raise ValueError(
            f"the axes multiply to {count:,} combinations ({name}: {sizes}), and the limit is {MOST_COMBINATIONS}"
        )
    return presets
