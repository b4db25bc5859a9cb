"""`gpubench show RESULT`: one result, and the log of what failed."""

import argparse
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from gpubench_ops.cli.command import FINE, Context, Subcommand

if TYPE_CHECKING:
    from gpubench_ops.warehouse.results import StoredResult

_LINES_SHOWN = 40


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("result", metavar="RESULT", help="a result's id or its start, or a result's folder")
    parser.add_argument("--logs", action="store_true", help="print the whole log of every process")


def _files(name: str) -> list[Path]:
    """A result is a file until its night ends, and for good after `run --out`."""
    from gpubench_ops.night.spool import spool_folder
    from gpubench_ops.runner.attempt import RESULT_FILE

    found = [Path(name), Path(name, RESULT_FILE)]
    if re.fullmatch(r"\w{6,}", name):
        found += [*spool_folder().glob(f"{name}*/{RESULT_FILE}"), *Path().glob(f"{name}*/{RESULT_FILE}")]
        found += Path().glob(f"*/{name}*/{RESULT_FILE}")
    return list(dict.fromkeys(path.resolve() for path in found if path.is_file()))


def _read(name: str, context: Context) -> tuple["StoredResult", dict[str, str]]:
    from gpubench_ops.host.files import read_text
    from gpubench_ops.importers.result_file import read_result_file
    from gpubench_ops.warehouse.results import StoredResult, read_log, read_result, whole_id

    if len(files := _files(name)) == 1:
        (run,) = read_result_file(files[0], read_text(files[0])).runs
        return StoredResult(run.result, {}), dict(run.logs)
    with context.warehouse.reading() as session:
        stored = read_result(session, whole_id(session, name))
        assert stored
        logs = {
            run.log: read_log(session, stored.result.id, run.log) for run in stored.result.runs if run.log
        }
    return stored, {name: text for name, text in logs.items() if text is not None}


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.reports.markdown import points_table
    from gpubench_ops.reports.processes import process_names

    stored, logs = _read(arguments.result, context)
    result = stored.result
    lines = [
        f"{result.job.label} on {result.job.host}, {result.started_at:%Y-%m-%d %H:%M} UTC ({result.job.purpose})",
        ": ".join(filter(None, [result.status.value, result.detail])),
        *(f"  {name}: {value}" for name, value in result.fingerprint.flat().items()),
        *(["", points_table([stored])] if result.measurements else []),
    ]
    failed = [run for run in result.runs if run.status.is_failure]
    telling = failed or result.runs[-1:] * result.status.is_failure
    for run, name in zip(result.runs, process_names(result), strict=True):
        if not (arguments.logs or run in telling):
            continue
        log = logs.get(run.log or "", "No log of this process was kept.").splitlines()
        shown = log if arguments.logs else log[-_LINES_SHOWN:]
        lines += [
            "",
            f"--- {name}: {run.status.value}",
            *[f"$ {shlex.join(run.command)}"] * bool(run.command),
        ]
        lines += [f"[{len(log) - len(shown):,} earlier lines: see --logs]"] * (len(shown) < len(log)) + shown
    # A log can hold escape sequences, which would act on the terminal.
    harmless = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", "\n".join(lines))
    context.show(result.model_dump(mode="json") | {"quarantined": stored.quarantined, "logs": logs}, harmless)
    return FINE


COMMAND = Subcommand("show", "print a result, and the log of what failed", _add_arguments, _run)
