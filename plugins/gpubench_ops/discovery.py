"""Finds the modules of a package, so that adding a suite or a command edits no list."""

import importlib
import pkgutil
from functools import cache
from importlib.util import find_spec
from types import ModuleType

_SUITES = "gpubench_ops.suites"


@cache
def _names_in(package: str) -> list[str]:
    return [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]


def modules_of(package: str) -> list[ModuleType]:
    return [importlib.import_module(f"{package}.{name}") for name in _names_in(package)]


def suite_module(suite: str, name: str) -> ModuleType | None:
    """Imports a module of a suite's folder. Returns None if there is no such suite or module."""
    path = f"{_SUITES}.{suite}.{name}"
    return importlib.import_module(path) if suite in _names_in(_SUITES) and find_spec(path) else None


def suite_modules(name: str) -> dict[str, ModuleType]:
    """Imports the module of this name from each suite that has one. The keys are the suites' names."""
    return {suite: module for suite in _names_in(_SUITES) if (module := suite_module(suite, name))}
