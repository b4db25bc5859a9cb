"""What an import did or would do, as text and as JSON."""

import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import IO, Any

from gpubench_ops.importers.importing import FileReport, ImportReport, RunReport
from gpubench_ops.reports.markdown import counted

_RUNS_SHOWN = 5  # of each file
_SERIES_SHOWN = 200
_FILES_SHOWN = 5  # more are summed up by folder
_NAMES_SHOWN = 3
_DATE_SOURCES = {"contents": "its contents", "path": "its path", "option": "--date"}
_LEFT_OUT = {"unrecognised": "Left out", "undated": "Not stored", "unnamed": "Not stored"}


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
        "guess": outcome.guess,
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
        self._environments: dict[Path, set[str]] = defaultdict(set)
        self._models: dict[Path, set[str]] = defaultdict(set)

    def add(self, outcome: RunReport) -> None:
        job = outcome.run.result.job
        self._environments[outcome.path.parent].add(job.environment.name)
        self._models[outcome.path.parent].add(job.model.name)
        wanted = outcome.path in self._shown or len(self._shown) < _FILES_SHOWN
        if wanted and len(self._shown[outcome.path]) < _RUNS_SHOWN:
            # Without its log, which can be large.
            self._shown[outcome.path].append(replace(outcome, run=replace(outcome.run, logs={})))

    def write(self, report: ImportReport, out: IO[str], *, dry_run: bool) -> None:
        files = {file.path: file for file in report.files if file.path and file.runs}
        few = len(files) <= _FILES_SHOWN
        lines = list(self._file_lines(files, dry_run) if few else self._folder_lines(files))
        lines += _join_lines(report, _SERIES_SHOWN if few else _NAMES_SHOWN) if dry_run else []
        lines += ["Name a file to see its values, or use --json for them all."] * (dry_run and not few)
        lines.append(_summary(report, dry_run))
        out.write("".join(printable(line) + "\n" for line in lines))

    def _file_lines(self, files: dict[Path, FileReport], dry_run: bool) -> Iterator[str]:
        for path, file in files.items():
            yield f"{path}: {file.format}, {_tally([file])}"
            shown = self._shown[path] if dry_run else []
            yield from (line for outcome in shown for line in _run_lines(outcome))
            yield from [f"  and {file.runs - len(shown):,} more runs"] * (0 < len(shown) < file.runs)

    def _folder_lines(self, files: dict[Path, FileReport]) -> Iterator[str]:
        folders: dict[Path, list[FileReport]] = defaultdict(list)
        for path, file in files.items():
            folders[path.parent].append(file)
        for folder, own in folders.items():
            yield f"{folder}/: {counted(len(own), 'file')}, {_tally(own)}"
            if models := self._models[folder]:
                named = _some(models) if len(models) == 1 else counted(len(models), "model")
                yield f"  {named} in {_some(self._environments[folder])}"


def _some(names: Iterable[str]) -> str:
    ordered = sorted(names)
    rest = len(ordered) - _NAMES_SHOWN
    return ", ".join(ordered[:_NAMES_SHOWN]) + f" and {rest:,} more" * (rest > 0)


def printable(text: str) -> str:
    """Names come from other people's files, so they must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", "?", text)


def problem_lines(report: ImportReport) -> list[str]:
    files = [(file.path, file) for file in report.files if file.path]
    lines = _by_folder("Warning", [(path, warning) for path, file in files for warning in file.warnings])
    lines += [f"Hint: {hint}" for hint in report.hints]
    for state, heading in _LEFT_OUT.items():
        causes = [(path, str(f.cause).removeprefix(f"{path}: ")) for path, f in files if f.state == state]
        lines += _by_folder(heading, causes)
    lines += [f"Unreadable: {file.cause}" for file in report.files if file.state == "unreadable"]
    return [printable(line) for line in lines]


def _by_folder(heading: str, problems: Sequence[tuple[Path, str]]) -> list[str]:
    """Of many, gives a folder's first of each kind. Those of one kind start with the same words."""
    kinds: dict[object, list[tuple[Path, str]]] = defaultdict(list)
    for path, problem in problems:
        kind = (path.parent, *re.findall(r"[a-z]+", problem)[:4])
        kinds[kind if len(problems) > _FILES_SHOWN else (path, problem)].append((path, problem))
    lines = []
    for (path, problem), *others in kinds.values():
        more = len({other for other, _ in others} - {path})
        lines.append(f"{heading}: {path}{f' and {more:,} more in its folder' * bool(more)}: {problem}")
    return lines


def _tally(files: Sequence[FileReport]) -> str:
    counts = {
        "new": sum(file.new_runs for file in files),
        "failed": sum(file.failed_runs for file in files),
        "not stored": sum(file.unstored_runs for file in files),
    }
    some = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count or what == "new")
    tally = f"{counted(sum(file.runs for file in files), 'run')} ({some})"
    nights = [night for file in files for night in (file.first_date, file.last_date) if night]
    if not nights:
        return f"{tally}, no date" if counts["not stored"] else tally
    sources = dict.fromkeys(_DATE_SOURCES[file.date_from] for file in files if file.date_from)
    dates = " to ".join(dict.fromkeys(map(str, (min(nights), max(nights)))))
    return f"{tally}, {dates}, from {' or '.join(sources)}"


def _run_lines(outcome: RunReport) -> list[str]:
    result = outcome.run.result
    night = f"{result.job.night} " if outcome.run.date_from else ""
    lines = [f"  {night}{result.job.label}: {result.status}{f' ({result.detail})' if result.detail else ''}"]
    for m in result.measurements:
        value = m.reason if m.value is None else f"{m.value:.7g} {m.unit}"
        lines.append(f"    {m.point.label} {m.metric}: {value}")
    return lines


def _join_lines(report: ImportReport, most: int) -> list[str]:
    lines = [
        f"{name.label}\n  would join {matches[0].label}"
        if len(matches) == 1
        else f"{name.label}\n  stays apart: it fits {len(matches)} live series; use --host, --gpu or --param"
        for name, matches in report.series.items()
        if matches
    ]
    shown = [part for line in lines[:most] for part in line.rsplit("\n", 1)]
    return shown + [f"and {len(lines) - most:,} more series"] * (len(lines) > most)


def _summary(report: ImportReport, dry_run: bool) -> str:
    new = sum(file.new_runs for file in report.files)
    known = sum(file.runs - file.new_runs - file.unstored_runs for file in report.files)
    joined = sum(len(matches) == 1 for matches in report.series.values())
    parts = [f"{'Would add' if dry_run else 'Added'} {counted(new, 'run')}"]
    parts += [f"{known:,} already there"] * bool(known)
    if quarantined := sum(file.quarantined for file in report.files):
        parts.append(f"{counted(quarantined, 'measurement')} quarantined")
    parts.append(f"{joined:,} of {len(report.series):,} series continue one that gpubench measures here")
    if left_out := sum(file.state != "read" for file in report.files):
        parts.append(f"{counted(left_out, 'file')} left out")
    return "; ".join(parts) + "."
