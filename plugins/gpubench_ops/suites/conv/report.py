"""The report on collecting, publishing and replaying convolutions."""

from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from gpubench_ops.records import Result
from gpubench_ops.records.kernels import KernelFacts
from gpubench_ops.reports.markdown import cell, code_block, counted, table, text
from gpubench_ops.suites.conv.records import ConvDirection
from gpubench_ops.suites.conv.replay import CONV_US, MODEL, OFFERED, ReplayFacts, convolutions_in
from gpubench_ops.suites.conv.selection import in_words
from gpubench_ops.suites.conv.suite import PUBLISHED, ConvFacts
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult

_FAILURES_SHOWN = 10


def report(results: Sequence[StoredResult], warehouse: Warehouse | None, folder: Path) -> str:
    collected = [stored.result for stored in results if stored.result.job.model != MODEL]
    replayed = [_replayed(stored) for stored in results if stored.result.job.model == MODEL]
    return "\n\n".join([_datasets(collected)] * bool(collected) + replayed)


def _datasets(results: Sequence[Result]) -> str:
    rows = []
    for result in results:
        if PUBLISHED in result.job.points:
            rows.append((result.job.label, result.detail or ""))
        elif result.measurements:
            first = result.measurements[0]
            left_out = f"convolutions left out: {ConvFacts.of(result).left_out}"
            said = first.reason if first.value is None else f"Collected {first.value:.0f} shapes; {left_out}"
            rows.append((result.job.label, said or ""))
    return f"## Convolution datasets\n\n{table(['job', 'outcome'], rows)}"


def _replayed(stored: StoredResult) -> str:
    result, directions = stored.result, get_args(ConvDirection)
    names, kernels = convolutions_in(result.job.points), KernelFacts.of(result)
    rows = [(name, *(cell(stored, CONV_US.at(f"{way} {name}")) for way in directions)) for name in names]
    parts = [f"## Convolutions replayed in {text(result.job.environment.label)}", text(_outcome(result))]
    parts += [table(["convolution", *(f"{way}, us" for way in directions)], rows)] * bool(rows)
    # Without a run of its own, a pass only shares the job's failure.
    failed = [one for one in result.measurements if one.is_failure and one.runs and one.point != OFFERED]
    for one in failed[:_FAILURES_SHOWN]:
        parts += [text(f"{one.test}: {one.reason}"), *map(code_block, kernels.since(KernelFacts(), one.test))]
    return "\n\n".join(parts)


def _outcome(result: Result) -> str:
    facts, names = ReplayFacts.of(result), convolutions_in(result.job.points)
    offered = next((one for one in result.measurements if one.point == OFFERED), None)
    if not names:
        return f"Nothing was replayed: {(offered and offered.reason) or 'the dataset came after the plan'}."
    said = [f"{len(names):,} of {offered.value:,.0f} convolutions."] if offered and offered.value else []
    said += [f"{facts.cut:,} had the batch lowered to fit max_mib."] * bool(facts.cut)
    said += [f"Cannot be replayed: {in_words(facts.not_replayable)}."] * bool(facts.not_replayable)
    right, passes = (
        facts.error_shares,
        counted(sum(p != OFFERED for p in result.job.points), "pass", "passes"),
    )
    largest = f", with errors of at most {max(right.values()):.0%} of their limit" if right else ""
    return " ".join([*said, f"{len(right):,} of {passes} agree with the reference{largest}."])
