"""gpubench vram predict"""

import argparse
import logging
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from gpubench_ops.cli.command import FINE, Command, Context
from gpubench_ops.cli.llama_options import add_flag_options, presets_of

if TYPE_CHECKING:
    from gpubench_ops.llama.memory.fit import Fit
    from gpubench_ops.llama.memory.sweep import Sweep

log = logging.getLogger(__name__)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL.gguf", help="the file, or any of its shards")
    parser.add_argument("--ctx", type=int, metavar="N", help="context in tokens (default: as trained)")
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
        "--budget-mib", type=float, metavar="N", help="also give the largest context that fits"
    )
    parser.add_argument("--env", metavar="NAME", help="calibrate with this environment's sweep")
    parser.add_argument("--host", metavar="NAME", help="calibrate with this host's sweep")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.errors import InputError
    from gpubench_ops.llama.gguf.metadata import read_metadata
    from gpubench_ops.llama.memory.fit import will_it_fit
    from gpubench_ops.llama.memory.flags import asked_run
    from gpubench_ops.llama.memory.layout import memory_layout

    layout = memory_layout(read_metadata(arguments.model))
    tokens = layout.trained_context if arguments.ctx is None else arguments.ctx
    if tokens is None:
        raise InputError.at(arguments.model, None, "states no context length: give --ctx")
    presets = presets_of(arguments, context.config.presets if arguments.preset else {})
    flags, *others = [flags for preset in presets.values() for flags in preset.combinations()] or [{}]
    if others:
        raise InputError(
            f"those are {1 + len(others)} combinations of flags: give one, with --flag NAME=VALUE"
        )
    run = asked_run(tokens, arguments.ubatch, arguments.kv_type, arguments.parallel, arguments.server, flags)
    wanted = {"environment": arguments.env, "host": arguments.host}
    fit = will_it_fit(layout, run, _sweeps(context), budget_mib=arguments.budget_mib, **wanted)
    said = [
        f"context {run.context:,}",
        f"ubatch {run.n_ubatch}",
        f"KV {'/'.join(dict.fromkeys(run.cache_types))}",
    ]
    if run.server:
        said.append(f"llama-server, slots: {run.sequences}{' in one cache' * run.unified}")
    document = {"architecture": layout.architecture, **asdict(run), **fit.model_dump()}
    heading = f"{arguments.model.name} ({layout.architecture}): {', '.join(said)}"
    context.show(document, "\n".join([heading, *_lines(fit)]))
    return FINE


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
    parts = {
        "weights": fit.model_mib,
        "KV cache": fit.kv_mib,
        "recurrent state": fit.recurrent_mib,
        "compute and backend" if fit.calibrated_by else "compute (estimate)": fit.overhead_mib,
        "total host memory" if fit.memory == "host" else "total VRAM": fit.total_mib,
    }
    lines = [f"  {name:20}{mib:12,.2f} MiB" for name, mib in parts.items()]
    if fit.calibrated_by:
        lines.append(f"Calibrated by the sweep of {fit.calibrated_by}.")
    if fit.budget_mib is not None:
        largest = (
            f"The largest context that fits is {fit.max_context:,}."
            if fit.max_context
            else "No context does."
        )
        lines.append(f"It {'fits' if fit.fits else 'does not fit'} in {fit.budget_mib:,.0f} MiB. {largest}")
    return lines + [f"Note: {note}." for note in fit.notes]


COMMAND = Command("vram predict", "predict a llama.cpp run's memory from a GGUF file", _add_arguments, _run)
