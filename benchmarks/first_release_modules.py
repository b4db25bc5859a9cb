"""Lets code that is written for today's modules run release 42febb4, where they had other names."""

import importlib
import sys
from pathlib import Path

_THEN = {
    "night": "workflow",
    "night.host_session": "workflow.host_session",
    "night.planning": "workflow.planning",
    "night.running": "workflow.running",
    "night.spool": "workflow.spool",
    "night.standalone": "workflow.night",
    "experiments.investigation": "workflow.investigation",
    "importers": "warehouse.importers",
    "importers.importing": "workflow.importing",
    "runner.attempt": "suites.attempt",
    "runner.bench": "suites.bench",
    "runner.registry": "suites",
}


def use_release(folder: Path) -> None:
    """Makes `gpubench_ops` the release that is unpacked in this folder. Call it before importing that."""
    if not (folder / "plugins" / "gpubench_ops" / "workflow").is_dir():
        sys.exit(f"{folder} is not release 42febb4, unpacked: it has no plugins/gpubench_ops/workflow")
    sys.path.insert(0, str(folder.absolute() / "plugins"))
    for now, then in _THEN.items():
        sys.modules[f"gpubench_ops.{now}"] = importlib.import_module(f"gpubench_ops.{then}")
    build = importlib.import_module("gpubench_ops.llama.build")  # a module then, and a package now
    vars(build)["git_mirror"] = importlib.import_module("gpubench_ops.llama.git_mirror")
