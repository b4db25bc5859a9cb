"""What a result's processes are called."""

import re

from gpubench_ops.records.result import Result, Run


def process_names(result: Result) -> list[str]:
    """Each pair's process is a job of its own, whose only repeat is #1. Here they are numbered by their pair."""
    if not (position := result.job.position):
        return [run.label for run in result.runs]

    def name(run: Run) -> str:
        # Where they are pooled, a log's name starts with its pair's number.
        pair = (run.log or "").partition("-")[0] if position.pair is None else str(position.pair + 1)
        return re.sub(r" #1$", f" #{pair}" * pair.isdecimal(), run.label)

    return list(map(name, result.runs))
