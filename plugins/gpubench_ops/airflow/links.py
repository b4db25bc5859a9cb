"""The buttons on a task's page that lead into the dashboard."""

from typing import TYPE_CHECKING

from airflow.sdk import BaseOperator, BaseOperatorLink

from gpubench_ops.airflow.base import airflow_url
from gpubench_ops.airflow.names import JOB_KEY, RESULT_KEY, VERDICT_KEY
from gpubench_ops.reports.links import dashboard_link

if TYPE_CHECKING:
    from airflow.sdk.types import TaskInstanceKey


def _link(ti_key: "TaskInstanceKey", pages: dict[str, str], otherwise: str) -> str:
    """Leads to the first of `pages` for whose XCom key the task has left an id."""
    from airflow.sdk.execution_time.xcom import XCom

    ids = ((page, XCom.get_value(ti_key=ti_key, key=key)) for key, page in pages.items())
    path = next((f"{page}/{found}" for page, found in ids if found), otherwise)
    return dashboard_link(path, airflow_url()) or ""


class ResultLink(BaseOperatorLink):
    """List it in an operator's `operator_extra_links`: a plugin's own list reaches only mapped tasks."""

    name = "Result"

    def get_link(self, operator: BaseOperator, *, ti_key: "TaskInstanceKey") -> str:
        return _link(ti_key, {RESULT_KEY: "results", JOB_KEY: "jobs"}, "results")


class VerdictLink(BaseOperatorLink):
    name = "Verdict"

    def get_link(self, operator: BaseOperator, *, ti_key: "TaskInstanceKey") -> str:
        return _link(ti_key, {VERDICT_KEY: "verdicts"}, "compare")
