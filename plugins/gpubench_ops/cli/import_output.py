"""What an import did or would do, as text and as JSON."""

import json
import re
import shutil
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from gpubench_ops.importers.importing import FileReport, ImportReport, RunReport
from gpubench_ops.reports.markdown import counted

_RUNS_SHOWN = 5  # of each file
_SERIES_SHOWN = 200
_DATE_SOURCES = {"contents": "its contents", "path": "its path", "option": "--date"}
_LEFT_OUT = {"undated": "Not stored", "unreadable": "Unreadable", "unrecognised": "Unrecognised"}


class JsonOutput:
    """Runs wait in a file, since there can be millions, and an error must still leave one whole document."""

    def __init__(self, scratch: IO[str]) -> None:
        self._scratch = scratch
        self._separator = "\n"

    def add(self, outcome: RunReport) -> None:
        self._scratch.write(self._separator + json.dumps(_run_document(outcome), allow_nan=False))
        self._separator = ",\n"

    def write(self, report: ImportReport, out: IO[str], *, dry_run: bool) -> None:
        rest = {
            "dry_run": dry_run,
            "files": [asdict(file) for file in report.files],
            "hints": report.hints,
            "series": [
                {"series": name.label, "live_matches": [live.label for live in matches]}
                for name, matches in report.series.items()
            ],
        }
        out.write('{"runs": [')
        self._scratch.seek(0)
        shutil.copyfileobj(self._scratch, out)
        out.write("\n]," + json.dumps(rest, indent=2, default=str).removeprefix("{") + "\n")


def _run_document(outcome: RunReport) -> dict[str, Any]:
    result, job = outcome.run.result, outcome.run.result.job
    shown = {"test", "metric", "value", "unit", "params", "status", "reason"}
    measurements = [
        json.loads(m.model_dump_json(include=shown)) | {"quarantine": reason, "joins": live and live.label}
        for m, reason, live in zip(result.measurements, outcome.quarantine, outcome.joins, strict=True)
    ]
    return {
        "file": str(outcome.path),
        "id": result.id,
        "new": outcome.new,
        "date": job.night.isoformat() if outcome.run.date_from else None,
        "date_from": outcome.run.date_from,
        "host": job.host,
        "environment": job.environment.name,
        "variant": job.environment.variant,
        "model": job.model.name,
        "suite": job.suite,
        "status": result.status.value,
        "detail": result.detail,
        "fingerprint": result.fingerprint.flat(),
        "measurements": measurements,
    }


class TextOutput:
    def __init__(self) -> None:
        self._shown: dict[Path, list[RunReport]] = defaultdict(list)

    def add(self, outcome: RunReport) -> None:
        if len(self._shown[outcome.path]) < _RUNS_SHOWN:
            # Without its log, which can be large.
            self._shown[outcome.path].append(replace(outcome, run=replace(outcome.run, logs={})))

    def write(self, report: ImportReport, out: IO[str], *, dry_run: bool) -> None:
        lines = []
        for file in report.files:
            if file.path and file.format and (file.runs or file.warnings):
                lines.append(_file_line(file))
                shown = self._shown[file.path] if dry_run else []
                lines += [line for outcome in shown for line in _run_lines(outcome)]
                lines += [f"  and {file.runs - len(shown):,} more runs"] * (0 < len(shown) < file.runs)
        lines += _join_lines(report) if dry_run else []
        lines.append(_summary(report, dry_run))
        out.write("".join(printable(line) + "\n" for line in lines))


def printable(text: str) -> str:
    """Names come from other people's files, so they must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def problem_lines(report: ImportReport) -> list[str]:
    lines = [f"Warning: {file.path}: {warning}" for file in report.files for warning in file.warnings]
    lines += [f"Hint: {hint}" for hint in report.hints]
    for state, heading in _LEFT_OUT.items():
        lines += [f"{heading}: {file.cause}" for file in report.files if file.state == state]
    return [printable(line) for line in lines]


def _file_line(file: FileReport) -> str:
    counts = {"new": file.new_runs, "failed": file.failed_runs}
    some = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count or what == "new")
    dates = " to ".join(dict.fromkeys(map(str, (file.first_date, file.last_date))))
    dated = f"{dates}, from {_DATE_SOURCES[file.date_from]}" if file.date_from else "no date"
    return f"{file.path}: {file.format}, {counted(file.runs, 'run')} ({some}), {dated}"


def _run_lines(outcome: RunReport) -> list[str]:
    result = outcome.run.result
    night = f"{result.job.night} " if outcome.run.date_from else ""
    lines = [f"  {night}{result.job.label}: {result.status}{f' ({result.detail})' if result.detail else ''}"]
    for m in result.measurements:
        value = m.reason if m.value is None else f"{m.value:g} {m.unit}"
        lines.append(f"    {m.point.label} {m.metric}: {value}")
    return lines


def _join_lines(report: ImportReport) -> list[str]:
    lines = [
        f"{name.label}\n  would join {matches[0].label}"
        if len(matches) == 1
        else f"{name.label}\n  stays apart: it fits {len(matches)} live series; use --host, --gpu or --param"
        for name, matches in report.series.items()
        if matches
    ]
    shown = [part for line in lines[:_SERIES_SHOWN] for part in line.rsplit("\n", 1)]
    return shown + [f"and {len(lines) - _SERIES_SHOWN:,} more: see --json"] * (len(lines) > _SERIES_SHOWN)


def _summary(report: ImportReport, dry_run: bool) -> str:
    new = sum(file.new_runs for file in report.files)
    known = sum(file.runs - file.new_runs for file in report.files if file.state == "read")
    joined = sum(len(matches) == 1 for matches in report.series.values())
    parts = [f"{'Would add' if dry_run else 'Added'} {counted(new, 'run')}"]
    parts += [f"{known:,} already there"] * bool(known)
    if quarantined := sum(file.quarantined for file in report.files):
        parts.append(f"{counted(quarantined, 'measurement')} quarantined")
    parts.append(f"{joined:,} of {len(report.series):,} series continue one that gpubench measures here")
    if left_out := sum(file.state != "read" for file in report.files):
        parts.append(f"{counted(left_out, 'file')} left out")
    return "; ".join(parts) + "."
