"""The names that docs/public-surface.md promises, one to a line, as the code has them now."""

import argparse
import inspect
from typing import get_args

from pydantic import BaseModel

from gpubench_ops import airflow, analysis
from gpubench_ops.airflow import names
from gpubench_ops.cli.main import build_parser
from gpubench_ops.config import Config
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.web.app import create_app


def commands(parser, words="gpubench"):
    yield words
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                yield from commands(subparser, f"{words} {name}")
        elif action.help != argparse.SUPPRESS:
            own = [flag for flag in action.option_strings if flag not in ("-h", "--help")]
            yield from (f"{words} {flag}" for flag in own)
            yield from (f"{words} {(own or [''])[-1]}={choice}" for choice in action.choices or ())


def config_keys(annotation, path):
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield f"{path}{name}"
            yield from config_keys(field.annotation, f"{path}{name}.")
    for inner in get_args(annotation):
        yield from config_keys(inner, path)


def python_names(package):
    for name in package.__all__:
        thing = getattr(package, name)
        yield f"{package.__name__}.{name}"
        ours = [c.__init__ for c in getattr(thing, "__mro__", ()) if c.__module__.startswith("gpubench_ops")]
        for function in ours or [thing]:
            for parameter in inspect.signature(function).parameters.values():
                if parameter.name != "self" and parameter.kind is not parameter.VAR_KEYWORD:
                    yield f"{package.__name__}.{name}({parameter.name})"


def surface():
    found = {*commands(build_parser()), *config_keys(Config, "key ")}
    for name, suite in all_suites().items():
        found |= {*config_keys(suite.settings_type, f"key suites.{name}.")}
    found |= {*python_names(analysis), *python_names(airflow)}
    found |= {f"dag {dag}" for dag in (names.NIGHTLY_DAG, names.ANALYSIS_DAG, names.COMPARE_DAG)}
    return found | {f"route {route.path}" for route in create_app(lambda: None).routes}
