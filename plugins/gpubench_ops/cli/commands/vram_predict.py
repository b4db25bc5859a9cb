"""gpubench vram predict"""

import argparse
import logging
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from gpubench_ops.cli.command import CANNOT_TELL, FINE, Context, Subcommand
from gpubench_ops.cli.llama_options import add_flag_options, presets_of

if TYPE_CHECKING:
    from gpubench_ops.llama.memory.sweep import Sweep
    from gpubench_ops.llama.memory_fit import Fit

log = logging.getLogger(__name__)


def _budgets(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split("/")]
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number, or one for each GPU as in 24000/12000"
        ) from None


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.gguf", help="the file, or any of its shards")
    parser.add_argument(
        "--ctx",
        type=int,
        action="append",
        metavar="N",
        help="context in tokens (default: as trained); repeat for a table",
    )
    parser.add_argument("--ubatch", type=int, default=512, metavar="N", help="llama.cpp's -ub (default: 512)")
    parser.add_argument(
        "--kv-type", type=str.lower, default="f16", metavar="TYPE", help="such as q8_0 (default: f16)"
    )
    parser.add_argument("--parallel", type=int, metavar="N", help="sequences that divide the context")
    parser.add_argument(
        "--server", action="store_true", help="llama-server; without --parallel, four slots in one cache"
    )
    add_flag_options(parser)
    parser.add_argument(
        "--budget-mib",
        type=_budgets,
        metavar="N",
        help="also give the largest context that fits; N/N for each GPU",
    )
    parser.add_argument(
        "--shared-memory",
        action="store_true",
        help="the GPU's memory is the host's, as on an APU: count both",
    )
    parser.add_argument(
        "--build", type=int, metavar="N", help="llama.cpp's build number, where no sweep shows it"
    )
    parser.add_argument("--env", metavar="NAME", help="calibrate with this environment's sweep")
    parser.add_argument("--host", metavar="NAME", help="calibrate with this host's sweep")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.errors import InputError
    from gpubench_ops.llama.gguf.metadata import read_metadata
    from gpubench_ops.llama.memory.flags import asked_run, described
    from gpubench_ops.llama.memory.layout import memory_layout
    from gpubench_ops.llama.memory_fit import will_it_fit

    layout = memory_layout(read_metadata(arguments.model))
    contexts = arguments.ctx or [layout.trained_context]
    if contexts == [None]:
        raise InputError.at(arguments.model, None, "states no context length: give --ctx")
    presets = presets_of(arguments, context.config.presets if arguments.preset else {})
    flags, *others = [flags for preset in presets.values() for flags in preset.combinations()] or [{}]
    if others:
        raise InputError(
            f"those are {1 + len(others)} combinations of flags: give one, with --flag NAME=VALUE"
        )
    if len(contexts) > 1 and flags.get("context"):
        raise InputError(f"the flags set a context of {flags['context']}, so --ctx cannot vary it")
    rest = arguments.ubatch, arguments.kv_type, arguments.parallel, arguments.server, flags
    runs, sweeps = [asked_run(tokens, *rest) for tokens in contexts], _sweeps(context)
    for file in {one.path for one in (runs[0].draft, runs[0].projector) if one and one.path}:
        read_metadata(file)  # a mistyped name is an error, and no reason for a lower bound
    wanted = {
        "environment": arguments.env,
        "host": arguments.host,
        "shared_memory": arguments.shared_memory,
        "build": arguments.build,
    }
    fits = [will_it_fit(layout, run, sweeps, budget_mib=arguments.budget_mib, **wanted) for run in runs]
    documents = [
        {"architecture": layout.architecture, **asdict(run), **fit.model_dump()}
        for run, fit in zip(runs, fits, strict=True)
    ]
    name, said = f"{arguments.model.name} ({layout.architecture})", described(runs[0])
    if len(runs) == 1:
        context.show(documents[0], "\n".join([f"{name}: {said}", *_lines(fits[0])]))
    else:
        lines = _table(dict(zip(contexts, fits, strict=True)))
        context.show({"predictions": documents}, "\n".join([f"{name}: {said.partition(', ')[2]}", *lines]))
    return (
        CANNOT_TELL if any(fit.lower_bound or (fit.budget_mib and fit.fits is None) for fit in fits) else FINE
    )


def _sweeps(context: Context) -> "list[Sweep]":
    from gpubench_ops.warehouse.connection import WarehouseUnavailable
    from gpubench_ops.warehouse.memory_sweeps import latest_sweeps

    try:
        with context.warehouse.reading() as session:
            return latest_sweeps(session)
    except WarehouseUnavailable as outage:
        log.warning("No sweeps can be read: %s", outage)
        return []


def _lines(fit: "Fit") -> list[str]:
    rows = fit.parts | {"at least" if fit.lower_bound else f"total {fit.memory_name}": fit.total_mib}
    lines = [f"  {name:20}{mib:12,.2f} MiB" for name, mib in rows.items()]
    for number, gpu in enumerate(fit.gpus if len(fit.gpus) > 1 else ()):
        budget = "" if gpu.budget_mib is None else f" of {gpu.budget_mib:,.0f}"
        lines.append(f"    {f'on GPU {number}':18}{gpu.total_mib:12,.2f} MiB{budget}")
    return [*lines, *_closing(fit.conclusion, [fit])]


def _table(fits: "dict[int, Fit]") -> list[str]:
    first = next(iter(fits.values()))
    gpus = range(len(first.gpus) if len(first.gpus) > 1 else 0)
    rows = [
        [
            "context",
            "weights",
            "KV and state",
            "overhead",
            "total MiB",
            *(f"GPU {gpu}" for gpu in gpus),
            "fits",
        ]
    ]
    for tokens, fit in fits.items():
        sizes = [tokens, fit.model_mib, fit.kv_mib + fit.recurrent_mib, fit.overhead_mib, fit.total_mib]
        cells = [f"{size:,.0f}" for size in (*sizes, *(fit.gpus[gpu].total_mib for gpu in gpus))]
        cells[3:] = [">= " * fit.lower_bound + cell for cell in cells[3:]]
        rows.append([*cells, {True: "yes", False: "no", None: "unknown"}[fit.fits]])
    shown = slice(None if first.budget_mib else -1)
    lines = ["".join(f"{cell:>14}" for cell in row[shown]) for row in rows]
    return [*lines, *_closing(first.largest if first.max_context else "", list(fits.values()))]


def _closing(verdict: str, fits: "list[Fit]") -> list[str]:
    sweeps = [f"Calibrated by the sweep of {fit.calibrated_by}." for fit in fits if fit.calibrated_by]
    # Of notes that differ only in a size, the largest run's is kept.
    by_size = sorted(fits, key=lambda fit: fit.total_mib)
    notes = {re.sub(r"[\d,]+ MiB", "", note): f"Note: {note}." for fit in by_size for note in fit.notes}
    return [*dict.fromkeys(sweeps), *filter(None, [verdict]), *notes.values()]


COMMAND = Subcommand(
    "vram predict", "predict a llama.cpp run's memory from a GGUF file", _add_arguments, _run
)
