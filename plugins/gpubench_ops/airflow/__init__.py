"""Operators and DAG factories. Names resolve on first use: Airflow imports the plugin before it is set up."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpubench_ops.airflow.analysis import analysis_dag as analysis_dag
    from gpubench_ops.airflow.compare import compare_dag as compare_dag
    from gpubench_ops.airflow.dags import all_dags as all_dags
    from gpubench_ops.airflow.host_operators import QualityCheckOperator as QualityCheckOperator
    from gpubench_ops.airflow.job_operators import BuildOperator as BuildOperator
    from gpubench_ops.airflow.job_operators import GdnOperator as GdnOperator
    from gpubench_ops.airflow.job_operators import LoadTimeOperator as LoadTimeOperator
    from gpubench_ops.airflow.nightly import nightly_dag as nightly_dag

_MODULES = {
    "dags": ("all_dags",),
    "hook": ("GpubenchHook",),
    "nightly": ("nightly_dag",),
    "analysis": ("analysis_dag",),
    "compare": ("CompareOperator", "compare_dag"),
    "backfill": ("BackfillOperator", "DriverVerdictOperator"),
    "host_operators": ("PlanOperator", "QualityCheckOperator", "ReleaseHostOperator"),
    "job_operators": (
        "BuildOperator",
        "CommandOperator",
        "ConvDatasetOperator",
        "GdnOperator",
        "LlamaMemoryOperator",
        "LoadTimeOperator",
        "OutputOperator",
        "QuantizationOperator",
        "ServerOperator",
        "VramSweepOperator",
    ),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
