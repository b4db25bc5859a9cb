"""Finds the modules of a package, so that adding a suite or a command edits no list."""

import importlib
import pkgutil
from importlib.util import find_spec
from types import ModuleType


def modules_of(package: str) -> list[ModuleType]:
    found = pkgutil.iter_modules(importlib.import_module(package).__path__)
    return [importlib.import_module(f"{package}.{module.name}") for module in found]


def suite_modules(name: str) -> dict[str, ModuleType]:
    """Imports the module of this name from each suite's folder that has one. The keys are the folders' names."""
    package = importlib.import_module("gpubench_ops.suites")
    wanted = {
        folder.name: f"{package.__name__}.{folder.name}.{name}"
        for folder in pkgutil.iter_modules(package.__path__)
    }
    return {suite: importlib.import_module(path) for suite, path in wanted.items() if find_spec(path)}
