"""gpubench conv: writes both convolution datasets, from models or from MIOpen logs."""

import argparse
import logging
import os
import tempfile
from pathlib import Path

from gpubench_ops.cli.command import FINE, FOUND_A_PROBLEM, Context, Subcommand, refuse_unused
from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.records import Environment, Job, Model, Purpose, new_id, utc_now
from gpubench_ops.suites.conv.records import ConvCollection

log = logging.getLogger(__name__)

_MODEL_OPTIONS = ("mode", "model_configs", "miopen", "gpus", "jobs", "env")
_VERSION_FIELDS = (
    "published", "refusals", "folder", "sha256", "rows_2d", "rows_3d", "added", "removed", "torch", "torchvision",
)  # fmt: skip


def add_arguments(parser: argparse.ArgumentParser) -> None:
    files = {"nargs": "+", "action": "extend", "type": Path, "metavar": "FILE"}
    add = parser.add_argument
    add("--mode", choices=("small", "half", "full"), type=str.lower, help="a built-in set of configurations")
    add("--model-configs", **files, help="your own configurations, alone or on top of a mode")  # type: ignore[arg-type]
    add("--from-log", **files, help="read MIOpenDriver commands instead of running models")  # type: ignore[arg-type]
    add("--out", type=Path, required=True, metavar="DIR", help="where the datasets are published")
    add("--allow-shrink", action="store_true", help="accept fewer rows than DIR holds now")
    add("--miopen", action="store_true", help="capture from MIOpen on AMD GPUs instead of tracing")
    add("--gpus", metavar="LIST", help="for --miopen: numbers or PCI addresses, as in 0,1 (default: all)")
    add("-j", "--jobs", type=int, metavar="N", help="processes side by side (default: one per GPU, or 1)")
    add("--env", metavar="NAME", help="run in this configured environment, not in gpubench's own Python")
    add("--host", help="for --env: this machine's name in the config")


def run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.suites.conv.dataset import read_dataset
    from gpubench_ops.suites.conv.gate import shrinkage
    from gpubench_ops.suites.conv.logs import read_logs
    from gpubench_ops.suites.conv.publishing import describe, left_out_lines, publish

    _check_usage(arguments)
    warehouse = context.warehouse
    collection = read_logs(arguments.from_log) if arguments.from_log else _run_models(arguments, context)
    version = publish(
        warehouse, collection, arguments.out, version_id=new_id(), allow_shrink=arguments.allow_shrink
    )
    lines = [_tally(collection), *left_out_lines(collection), describe(version)]
    could_allow = not (
        version.published or arguments.allow_shrink or any(s.error for s in collection.sources)
    )
    if could_allow and shrinkage(collection.shapes, read_dataset(arguments.out)):
        lines.append("If a smaller dataset is what you want, add --allow-shrink.")
    for name, rows in (("2D", version.rows_2d), ("3D", version.rows_3d)):
        if version.published and not rows:
            log.warning(
                "The %s dataset has no rows, and Composable Kernel's loader fails on an empty one", name
            )
    document = {name: getattr(version, name) for name in _VERSION_FIELDS}
    context.show(
        {**document, "sources": [source.model_dump() for source in collection.sources]}, "\n".join(lines)
    )
    return FINE if version.published else FOUND_A_PROBLEM


def _check_usage(arguments: argparse.Namespace) -> None:
    from gpubench_ops.suites.conv.suite import MAX_JOBS

    if arguments.from_log and (given := [n for n in _MODEL_OPTIONS if getattr(arguments, n)]):
        raise InputError(f"--from-log runs no model, so it takes no --{given[0].replace('_', '-')}")
    if not arguments.env:
        refuse_unused(arguments, ["host"], "needs --env")
    if not (arguments.from_log or arguments.mode or arguments.model_configs):
        raise InputError("give --mode, --model-configs or --from-log")
    if arguments.gpus and not arguments.miopen:
        raise InputError("--gpus needs --miopen; tracing uses no GPU")
    if arguments.jobs is not None and not 1 <= arguments.jobs <= MAX_JOBS:
        raise InputError(f"--jobs must be from 1 to {MAX_JOBS}")
    nearest = next(path for path in (arguments.out, *arguments.out.absolute().parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError.at(nearest, None, "--out must be a folder that you may write to")


def _run_models(arguments: argparse.Namespace, context: Context) -> ConvCollection:
    from gpubench_ops.runner.measuring import measure
    from gpubench_ops.suites.conv.suite import COLLECTED, ConvSettings, collection_in

    settings = ConvSettings(
        mode=arguments.mode,
        model_configs=tuple(arguments.model_configs or ()),
        miopen=arguments.miopen,
        gpus=tuple((arguments.gpus or "").replace(",", " ").split()),
        jobs=arguments.jobs,
    )
    count = len(settings.configs())  # a bad file is bad input here, not a failed job
    job = Job(
        suite="conv",
        purpose=Purpose.MANUAL,
        night=utc_now().date(),
        host="local",
        environment=_environment(arguments.env, context),
        model=Model(name=settings.dataset),
        points=(COLLECTED,),
        settings=settings.model_dump(mode="json"),
    )
    log.info("%s %d configurations", "Running" if settings.miopen else "Tracing", count)
    with tempfile.TemporaryDirectory() as results:
        result = measure(job, Path(results))
        collection = collection_in(Path(results, result.id))
    if collection is None:
        raise JobFailed(result.status, f"{result.detail}; {arguments.out} is unchanged")
    return collection


def _environment(name: str | None, context: Context) -> Environment:
    if name is None:
        return Environment(name="host")
    known = {environment.label: environment for environment in context.config.environments(context.host)}
    if name not in known:
        raise InputError(f"{context.host} has no environment {name!r}; known: {', '.join(known)}")
    return known[name]


def _tally(collection: ConvCollection) -> str:
    sources, left_out = collection.sources, collection.left_out
    if collection.method == "log":
        commands, others = sum(s.commands for s in sources), sum(s.other_operators for s in sources)
        return f"Convolution commands: {commands} read, {left_out} unusable. Other operators: {others}."
    failed = sum(source.error is not None for source in sources)
    return (
        f"Configurations: {len(sources) - failed} done, {failed} failed. Convolutions left out: {left_out}."
    )


COMMAND = Subcommand("conv", "write convolution test datasets for Composable Kernel", add_arguments, run)
