"""Our own result files, which keep their id and purpose."""

import re
from pathlib import Path

from pydantic import ValidationError

from gpubench_ops.errors import InputError
from gpubench_ops.host.files import read_text
from gpubench_ops.importers.reading import ImportedRun, Reading
from gpubench_ops.records import Result
from gpubench_ops.records.earlier_releases import from_file
from gpubench_ops.runner.attempt import concealed, mask_of


def is_result_file(text: str) -> bool:
    return text.lstrip().startswith("{") and bool(re.search(r'"job"\s*:\s*\{', text)) and '"suite"' in text


def read_result_file(path: Path, text: str) -> Reading:
    try:
        result = from_file(Result, text)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        cause = f"{place}: {first['msg']}" if place else first["msg"]
        raise InputError.at(path, None, f"not a whole result file: {cause}") from None
    logs, warnings, mask = {}, [], mask_of(result.job)  # an earlier release stored secrets
    for name in dict.fromkeys(run.log for run in result.runs if run.log):
        # The file may come from another machine, and must not pull in just any file of this one.
        if not (path.parent / name).resolve().is_relative_to(path.parent.resolve()):
            warnings.append(f"left out the log {name!r}, which lies outside the result's folder")
            continue
        try:
            logs[name] = mask(read_text(path.parent / name))
        except InputError as error:
            warnings.append(f"left out a log: {error}")
    return Reading(
        "result file", [ImportedRun(concealed(result), "contents", logs)], tuple(warnings), "result"
    )
