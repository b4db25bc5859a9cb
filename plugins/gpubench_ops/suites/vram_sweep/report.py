"""The batch sweeps' part of the night's report."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from gpubench_ops.records import NO_GPU
from gpubench_ops.reports.markdown import text
from gpubench_ops.runner.forked import ALLOCATED_MIB
from gpubench_ops.suites.vram_sweep.assessment import BatchSweepFacts
from gpubench_ops.suites.vram_sweep.formula_report import sweep_report
from gpubench_ops.suites.vram_sweep.storing import Versioned, versioned
from gpubench_ops.suites.vram_sweep.suite import RESERVED_MIB
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult

_TORCH_COLUMNS = {ALLOCATED_MIB.name: "torch allocated", RESERVED_MIB.name: "torch reserved"}


def _section(stored: StoredResult, warehouse: Warehouse | None, folder: Path) -> str:
    result = stored.result
    heading = f"### {text(result.job.model.name)} in {text(result.job.environment.label)}"
    facts = BatchSweepFacts.of(result)
    if (assessment := facts.assessment) is None:
        return f"{heading}\n\nThe sweep did not finish: {text(result.detail)}"
    known = Versioned(assessment, None)
    if warehouse:
        with warehouse.reading() as session:
            known = versioned(session, result, assessment)
    columns: dict[str, dict[int, float]] = defaultdict(dict)
    for one in stored.valid:
        if one.metric in _TORCH_COLUMNS and one.value is not None:
            columns[_TORCH_COLUMNS[one.metric]][int(one.params["batch_size"])] = one.value
    about = [known.version and f"Formula version {known.version}", facts.size, result.fingerprint.toolchain]
    quarantined = dict.fromkeys(stored.quarantined.values())
    parts = [
        heading,
        *(f"**Quarantined, so do not rely on this:** {text(reason)}." for reason in quarantined),
        text("; ".join(str(fact) for fact in about if fact)),
        sweep_report(
            known.assessment,
            memory="host memory" if result.job.environment.backend == NO_GPU else "VRAM",
            plot=folder / f"vram-sweep-{result.id}.svg",
            columns=columns,
        ),
    ]
    return "\n\n".join(filter(None, parts))


def report(results: Sequence[StoredResult], warehouse: Warehouse | None, folder: Path) -> str:
    return "\n\n".join(["## Batch sweep", *(_section(stored, warehouse, folder) for stored in results)])
