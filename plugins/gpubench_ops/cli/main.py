"""The gpubench command: parses arguments, and turns expected errors into messages and exit codes."""

import argparse
import errno
import json
import logging
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from gpubench_ops.cli.command import BAD_INPUT, FOUND_A_PROBLEM, Context, Subcommand
from gpubench_ops.discovery import modules_of
from gpubench_ops.errors import InputError, JobFailed, TemporaryError
from gpubench_ops.home import home

_GROUPS = {"vram": "fit a VRAM formula, or predict a llama.cpp run's memory"}


def _add_common(parser: argparse.ArgumentParser, default: object) -> None:
    parser.add_argument(
        "--config", type=Path, default=default, metavar="FILE", help="instead of gpubench.yaml"
    )
    parser.add_argument("--json", action="store_true", default=default, help="print one JSON document")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpubench", description="Nightly GPU benchmarking.", allow_abbrev=False
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    _add_common(parser, None)
    groups = {"": parser.add_subparsers(metavar="COMMAND")}
    commands: list[Subcommand] = [module.COMMAND for module in modules_of("gpubench_ops.cli.commands")]
    for command in commands:
        group, _, name = command.name.rpartition(" ")
        if group not in groups:
            groups[group] = (
                groups[""]
                .add_parser(group, help=_GROUPS[group])
                .add_subparsers(required=True, metavar="COMMAND")
            )
        subparser = groups[group].add_parser(
            name, help=command.summary, description=command.summary, allow_abbrev=False
        )
        command.add_arguments(subparser)
        _add_common(subparser, argparse.SUPPRESS)
        subparser.set_defaults(chosen=command)
    return parser


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt


def _fail(arguments: argparse.Namespace, message: str, code: int) -> int:
    print(f"gpubench: {message}", file=sys.stderr)
    if arguments.json:
        print(json.dumps({"error": message}))
    return code


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    arguments = parser.parse_args(argv)
    if arguments.version:
        print(version("gpubench-ops"))
        return 0
    if "chosen" not in arguments:
        parser.print_help(sys.stderr)
        return BAD_INPUT
    progress = logging.getLogger("gpubench_ops")
    handler = logging.StreamHandler(sys.stderr)
    progress.addHandler(handler)
    progress.setLevel(logging.INFO)
    # Both unwind the stack, which ends the job's processes and stores what it finished.
    stops = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in stops:
        signal.signal(number, _interrupt)
    try:
        return int(arguments.chosen.run(arguments, Context(arguments)))
    except InputError as error:
        return _fail(arguments, str(error), BAD_INPUT)
    except BrokenPipeError:  # as from `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (JobFailed, TemporaryError) as error:
        return _fail(arguments, str(error), FOUND_A_PROBLEM)
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        place = error.filename or is_full * f"the output, {home()} or {tempfile.gettempdir()}"
        return _fail(arguments, f"{place}: {error.strerror}" if place else str(error), BAD_INPUT)
    except KeyboardInterrupt:
        return _fail(arguments, "interrupted", 130)
    finally:
        progress.removeHandler(handler)
        for number in stops:
            signal.signal(number, signal.SIG_DFL)
