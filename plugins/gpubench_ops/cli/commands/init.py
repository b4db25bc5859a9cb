"""`gpubench init`: writes a config from what is on this machine."""

import argparse
import os
from pathlib import Path

from gpubench_ops.cli.command import FINE, Context, Subcommand


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.config.loading import CONFIG_NAME
    from gpubench_ops.starter_config import write_starter_config

    path = Path(arguments.config or os.environ.get("GPUBENCH_CONFIG") or CONFIG_NAME).expanduser().absolute()
    found = write_starter_config(path, force=arguments.force)
    lists = {
        "gpus": [gpu.identity.name for gpu in found.gpus],
        "containers": [container.name for container in found.containers],
        "models": [str(folder) for folder in found.model_folders],
        "llama.cpp": [str(found.programs)] if found.programs else [],
    }
    lines = [f"{kind + ':':12}{', '.join(names) or 'none found'}" for kind, names in lists.items()]
    text = "\n".join([*lines, "", f"Wrote {path}. Read it over, then run `gpubench doctor`."])
    context.show({"config": path, **{kind: lists[kind] for kind in ("gpus", "containers", "models")}}, text)
    return FINE


COMMAND = Subcommand("init", "write gpubench.yaml from what is on this machine", _add_arguments, _run)
