"""Runs an editable Great Expectations suite over a table."""

import logging
import os
import re
import threading
from collections import defaultdict
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from gpubench_ops.errors import InputError
from gpubench_ops.home import home
from gpubench_ops.host.files import read_text
from gpubench_ops.shipped import INCLUDE

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Failures:
    """The descriptions of the expectations that were not met."""

    rows: dict[int, list[str]]  # by the frame's index
    table: list[str]  # of those about the table as a whole


# Here, since it logs hundreds of lines while it is imported.
logging.getLogger("great_expectations").setLevel(logging.WARNING)


def suite_path(name: str) -> Path:
    """A copy in the state folder comes before the one that is shipped."""
    edited = home() / "expectations" / f"{name}.yaml"
    return edited if edited.exists() else INCLUDE / "expectations" / f"{name}.yaml"


@cache
def _batches() -> Any:
    os.environ["GX_ANALYTICS_ENABLED"] = "false"
    import great_expectations as gx  # takes seconds, so not at the top
    from great_expectations.data_context.types.base import ProgressBarsConfig
    from tqdm.auto import tqdm

    # Even hidden progress bars take a lock. By default forks share it, and one that is killed may keep it for ever.
    tqdm.set_lock(threading.RLock())
    tqdm.monitor_interval = 0
    logging.getLogger(ProgressBarsConfig.__module__).setLevel(logging.WARNING)  # it sets a level of its own
    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("gpubench").add_dataframe_asset("rows")
    return asset.add_batch_definition_whole_dataframe("all")


class _Loader(yaml.SafeLoader):
    """Reads 1e6 as a number, which YAML 1.1 takes for text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)


def _entries(path: Path, text: str) -> list[tuple[int, Any]]:
    """Each expectation as it is written, with its line."""
    try:
        root = yaml.compose(text, _Loader)
        keys = root.value if isinstance(root, yaml.MappingNode) else []
        lists = [value for key, value in keys if key.value == "expectations"]
        if len(lists) != 1 or not isinstance(lists[0], yaml.SequenceNode):
            raise InputError.at(path, None, "should hold one list named `expectations`")
        return [(node.start_mark.line + 1, _Loader("").construct_document(node)) for node in lists[0].value]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise InputError.at(path, line, f"not YAML: {error.problem}") from None
    except yaml.YAMLError as error:
        raise InputError.at(path, None, f"not YAML: {error}") from None


@lru_cache(maxsize=16)
def _parse_suite(path: Path, text: str) -> Any:
    import great_expectations as gx
    from great_expectations.expectations.expectation_configuration import ExpectationConfiguration

    expectations = []
    for line, entry in _entries(path, text):
        try:
            expectations.append(ExpectationConfiguration(**entry | {"meta": {"line": line}}).to_domain_obj())
        except Exception as error:  # the library raises many kinds
            cause = " ".join(str(error.__cause__ or error).split())
            raise InputError.at(path, line, f"not an expectation with `type` and `kwargs`: {cause}") from None
    return gx.ExpectationSuite(name=path.stem, expectations=expectations)


def _exception(outcome: Any) -> str:
    """The library gives one exception, or one for each metric."""
    reports = [outcome.exception_info, *outcome.exception_info.values()]
    messages = (report.get("exception_message") for report in reports if hasattr(report, "get"))
    return next((f" ({message})" for message in messages if message), "")


def validate(name: str, frame: "pd.DataFrame") -> Failures:
    """Checks the frame against `expectations/NAME.yaml`. An expectation that cannot run is an error, not a pass."""
    path = suite_path(name)
    batch = _batches().get_batch({"dataframe": frame})
    suite = _parse_suite(path, read_text(path, limit_mib=1))
    if batch.validate(suite, result_format="BOOLEAN_ONLY").success:  # cheaper than finding the rows
        return Failures({}, [])
    failures = Failures(defaultdict(list), [])
    for outcome in batch.validate(suite, result_format="COMPLETE").results:
        if outcome.success:
            continue
        expectation = outcome.expectation_config
        description = expectation.description or expectation.type
        if not outcome.result:
            columns = ", ".join(map(str, frame.columns))
            cause = f"{description!r} cannot be checked{_exception(outcome)}; the columns are {columns}"
            raise InputError.at(path, expectation.meta.get("line"), cause)
        indexes = outcome.result.get("unexpected_index_list")
        for index in indexes or ():
            failures.rows[int(index)].append(description)
        if not indexes:
            failures.table.append(description)
    return Failures(dict(failures.rows), failures.table)
