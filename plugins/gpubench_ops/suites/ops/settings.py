"""The keys and metrics of the `ops` suite."""

from typing import Literal

from pydantic import Field

from gpubench_ops.records import Metric, Model
from gpubench_ops.runner.suite import SuiteSettings

Graph = Literal["prompt", "generation"]
GRAPHS: tuple[Graph, Graph] = ("prompt", "generation")
BUILT_IN = Model(name="test-backend-ops")  # stands for that program's own cases

MOST_CASES = 1000

OP_US = Metric(name="op_us", unit="us", better="lower", quantity="speed")
OP_CHECKS = Metric(name="op_checks", unit="passed", better="higher", quantity="output", has_limit=True)
OPERATIONS = Metric(name="operations", unit="cases", better="higher", watched=False)
# A job that has this point brings the list of cases up to date.
LIST = OPERATIONS.at("list")


class OpsSettings(SuiteSettings):
    operations: tuple[str, ...] = ()  # patterns of test-backend-ops' own cases, which need no model
    cases: int = Field(50, ge=2, le=MOST_CASES)  # timed a night, for each model
    graphs: tuple[Graph, ...] = Field(GRAPHS, min_length=1)
    ubatch: int = Field(512, ge=1)
    context: int = Field(512, ge=1)
    flash_attn: bool = True
    type_k: str = "f16"
    type_v: str = "f16"
