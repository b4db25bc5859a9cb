"""`gpubench doctor`: checks the config against this machine."""

import argparse
from dataclasses import asdict

from gpubench_ops.cli.command import FINE, FOUND_A_PROBLEM, Command, Context


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", help="which of the config's hosts this machine is")


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.night.doctor import examine

    checks = list(examine(context.config, context.host))
    lines = []
    for check in checks:
        lines.append(f"{check.state:8} {check.subject}: {check.finding}")
        lines += [f"{'':8} fix: {check.fix}"] if check.fix else []
    problems, warnings = (sum(check.state == state for check in checks) for state in ("problem", "warning"))
    verdict = "Not ready" if problems else "Ready for a night"
    lines += ["", f"{verdict}. Problems: {problems}. Warnings: {warnings}."]
    context.show({"ok": not problems, "checks": [asdict(check) for check in checks]}, "\n".join(lines))
    return FOUND_A_PROBLEM if problems else FINE


COMMAND = Command(
    "doctor", "check the config against this machine, and say what to fix", _add_arguments, _run
)
