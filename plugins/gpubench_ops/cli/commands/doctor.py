"""`gpubench doctor`: checks the config against this machine."""

import argparse
import logging
import os
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from gpubench_ops.cli.command import FINE, FOUND_A_PROBLEM, Context, Subcommand
from gpubench_ops.errors import InputError

if TYPE_CHECKING:
    from gpubench_ops.doctor import Check

log = logging.getLogger(__name__)


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", help="which of the config's hosts this machine is")
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="also have llama.cpp allocate a known amount, and see that it shows",
    )
    parser.add_argument(
        "--bundle", type=Path, metavar="FILE", help="write the GPU's redacted files, as a .tar.gz"
    )


def _test_and_bundle(arguments: argparse.Namespace, context: Context) -> "list[Check]":
    from gpubench_ops.doctor.bundle import write_bundle
    from gpubench_ops.doctor.self_test import self_test
    from gpubench_ops.home import state_folder

    with tempfile.TemporaryDirectory(dir=state_folder("scratch")) as scratch:
        checks = list(self_test(context.config, context.host, Path(scratch))) if arguments.self_test else []
        if arguments.bundle:
            write_bundle(arguments.bundle, checks, Path(scratch), context.host)
            log.info("Wrote %s. Nothing has been sent; look through it before you do.", arguments.bundle)
    return checks


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.doctor import examine

    if arguments.bundle and os.path.lexists(arguments.bundle):
        raise InputError.at(arguments.bundle, None, "it exists, and a bundle never replaces a file")
    checks = list(examine(context.config, context.host))
    checks += _test_and_bundle(arguments, context) if arguments.self_test or arguments.bundle else []
    lines = []
    for check in checks:
        lines.append(f"{check.state:8} {check.subject}: {check.finding}")
        lines += [f"{'':8} fix: {check.fix}"] if check.fix else []
    problems, warnings = (sum(check.state == state for check in checks) for state in ("problem", "warning"))
    conclusion = "Not ready" if problems else "Ready for a night"
    lines += ["", f"{conclusion}. Problems: {problems}. Warnings: {warnings}."]
    context.show({"ok": not problems, "checks": [asdict(check) for check in checks]}, "\n".join(lines))
    return FOUND_A_PROBLEM if problems else FINE


COMMAND = Subcommand(
    "doctor", "check the config against this machine, and say what to fix", _add_arguments, _run
)
