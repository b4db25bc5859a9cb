"""The options that choose llama.cpp's flags and the tests' sizes, in place of the config's."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpubench_ops.errors import InputError

if TYPE_CHECKING:
    from gpubench_ops.config import Config
    from gpubench_ops.config.presets import Preset
    from gpubench_ops.night.overrides import Overrides

_SIZES = ("prompts", "generations", "depths")
LLAMA_OPTIONS = ("flag", "preset", "repeats", *_SIZES)


def _counts(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list of whole numbers, such as 512,2048"
        ) from None


def add_flag_options(parser: argparse.ArgumentParser) -> None:
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument(
        "--flag",
        action="append",
        default=[],
        metavar="NAME=VALUES",
        help="a llama.cpp flag, in place of the presets: ncmoe=10,20 tries both",
    )
    chosen.add_argument("--preset", action="append", default=[], metavar="NAME", help="only this preset")


def add_llama_options(parser: argparse.ArgumentParser) -> None:
    add_flag_options(parser)
    for name, what in zip(_SIZES, ("prompt sizes", "tokens to generate", "context depths"), strict=True):
        parser.add_argument(
            f"--{name}", type=_counts, metavar="N,N", help=f"llama-bench's {what}; 0 for none"
        )
    parser.add_argument("--repeats", type=int, metavar="N", help="processes for each point")


def has_llama_options(arguments: argparse.Namespace) -> bool:
    return any(getattr(arguments, name) not in (None, []) for name in LLAMA_OPTIONS)


def _preset_of(flags: list[str]) -> "Preset":
    from gpubench_ops.config.presets import Preset, parse_axes, within_the_limit

    axes: dict[str, list[str]] = defaultdict(list)
    for flag in flags:
        name, given, values = flag.partition("=")
        # As in llama-bench, commas part the values of all but the list of servers.
        axes[name] += ["true"] if not given else [values] if name.lstrip("-") == "rpc" else values.split(",")
    try:
        return within_the_limit({"--flag": Preset(flags=parse_axes(axes))})["--flag"]
    except ValueError as error:
        raise InputError(f"--flag: {error}") from None


def presets_of(arguments: argparse.Namespace, known: "dict[str, Preset]") -> "dict[str, Preset]":
    """Returns what --flag or --preset chooses, or else all that are known."""
    from gpubench_ops.config.validation import suggestion

    presets = {"flags": _preset_of(arguments.flag)} if arguments.flag else known
    for name in (name for name in arguments.preset if name not in presets):
        raise InputError(f"there is no preset {name!r}; {suggestion(name, presets)}")
    return {name: preset for name, preset in presets.items() if name in (arguments.preset or presets)}


def overrides_of(arguments: argparse.Namespace, config: "Config") -> "Overrides":
    from gpubench_ops.night.overrides import Overrides

    return Overrides(
        _preset_of(arguments.flag) if arguments.flag else None,
        presets_of(arguments, config.presets) if arguments.preset else {},
        [name for name in _SIZES if getattr(arguments, name)],
        arguments.repeats,
    )


def with_llama_options(
    config: "Config", arguments: argparse.Namespace, more_suites: Sequence[str] = ()
) -> "Config":
    """Returns the config with these options' presets, sizes and repeats, in `more_suites` too."""
    from pydantic import ValidationError

    from gpubench_ops.runner.registry import all_suites

    presets = presets_of(arguments, config.presets)
    sizes = {name: given for name in _SIZES if (given := getattr(arguments, name))}
    if (tests := [*sizes.get("prompts", ()), *sizes.get("generations", ())]) and not any(tests):
        raise InputError("--prompts and --generations leave no test")
    repeats = {} if arguments.repeats is None else {"repeats": arguments.repeats}
    suites = config.with_suites([*getattr(arguments, "suites", ()), *more_suites]).suites
    try:
        suites = {
            name: all_suites()[name].with_sizes(one.replace(**repeats), sizes) for name, one in suites.items()
        }
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"--{first['loc'][0]}: {first['msg'].removeprefix('Input ')}") from None
    return config.replace(presets=presets, suites=suites)
