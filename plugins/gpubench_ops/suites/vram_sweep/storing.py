"""Gives a nightly sweep's formula a version, if the quality gate held nothing of the sweep back."""

from pathlib import Path

from gpubench_ops.records import Purpose
from gpubench_ops.suites.vram_sweep.assessment import SweepFacts
from gpubench_ops.suites.vram_sweep.formula_versions import store_formula
from gpubench_ops.warehouse import Warehouse
from gpubench_ops.warehouse.results import StoredResult


def store(warehouse: Warehouse, stored: StoredResult, folder: Path) -> None:
    assessment = SweepFacts.of(stored.result).assessment
    if assessment and stored.result.job.purpose is Purpose.NIGHTLY and not stored.held_back:
        with warehouse.writing() as session:
            store_formula(session, stored.result, assessment)
