"""The button on a task's page that leads to its result in the dashboard."""

from typing import TYPE_CHECKING

from airflow.sdk import BaseOperator, BaseOperatorLink

if TYPE_CHECKING:
    from airflow.sdk.types import TaskInstanceKey


class ResultLink(BaseOperatorLink):
    """List it in an operator's `operator_extra_links`: a plugin's own list reaches only mapped tasks."""

    name = "Result"

    def get_link(self, operator: BaseOperator, *, ti_key: "TaskInstanceKey") -> str:
        from airflow.sdk.execution_time.xcom import XCom

        from gpubench_ops.reports.links import dashboard_link

        result_id = XCom.get_value(ti_key=ti_key, key="result_id")
        return dashboard_link(f"results/{result_id}" if result_id else "")
