"""Runs an editable Great Expectations suite over a table."""

import os
from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from gpubench_ops.errors import InputError
from gpubench_ops.home import home
from gpubench_ops.shipped import INCLUDE
from gpubench_ops.tables import read_text

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Failures:
    """The descriptions of the expectations that were not met."""

    rows: dict[int, list[str]]  # by the frame's index
    table: list[str]  # of those about the table as a whole


def suite_path(name: str) -> Path:
    """A copy in the state folder comes before the one that is shipped."""
    edited = home() / "expectations" / f"{name}.yaml"
    return edited if edited.exists() else INCLUDE / "expectations" / f"{name}.yaml"


@cache
def _batches() -> Any:
    os.environ["GX_ANALYTICS_ENABLED"] = "false"
    import great_expectations as gx  # takes seconds, so not at the top
    from great_expectations.data_context.types.base import ProgressBarsConfig

    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("gpubench").add_dataframe_asset("rows")
    return asset.add_batch_definition_whole_dataframe("all")


def _read_suite(path: Path) -> Any:
    import great_expectations as gx
    from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

    try:
        entries = list(yaml.safe_load(read_text(path, limit_mib=1))["expectations"])
    except (yaml.YAMLError, KeyError, TypeError) as error:
        raise InputError.at(path, None, f"not YAML with a list of `expectations`: {error}") from None
    expectations = []
    for number, entry in enumerate(entries, 1):
        try:
            expectations.append(ExpectationConfiguration(**entry).to_domain_obj())
        except Exception as error:  # the library raises many kinds
            raise InputError.at(path, None, f"expectation {number}: {error}") from None
    return gx.ExpectationSuite(name=path.stem, expectations=expectations)


def validate(name: str, frame: "pd.DataFrame") -> Failures:
    """Checks the frame against `expectations/NAME.yaml`. An expectation that cannot run is an error, not a pass."""
    path = suite_path(name)
    batch = _batches().get_batch({"dataframe": frame})
    failures = Failures(defaultdict(list), [])
    for outcome in batch.validate(_read_suite(path), result_format="COMPLETE").results:
        if outcome.success:
            continue
        expectation = outcome.expectation_config
        description = expectation.description or expectation.type
        if not outcome.result:
            columns = ", ".join(map(str, frame.columns))
            raise InputError.at(path, None, f"{description!r} cannot be checked; the columns are {columns}")
        indexes = outcome.result.get("unexpected_index_list")
        for index in indexes or ():
            failures.rows[int(index)].append(description)
        if not indexes:
            failures.table.append(description)
    return Failures(dict(failures.rows), failures.table)
