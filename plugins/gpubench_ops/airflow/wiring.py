"""Small operators that only pass things between tasks. They run on the server."""

from typing import Any

from airflow.sdk import BaseOperator, Context
from airflow.sdk.exceptions import AirflowFailException


class PickOperator(BaseOperator):
    """One stage's tickets. Airflow maps only over a task's whole output."""

    def __init__(self, *, plan_task: str, stage: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan_task = plan_task
        self.stage = stage

    def execute(self, context: Context) -> list[Any]:
        return list((context["ti"].xcom_pull(task_ids=self.plan_task) or {}).get(self.stage, []))


class ShowFailuresOperator(BaseOperator):
    """Turns the run red if a job failed or never answered, or if there was no plan."""

    def __init__(self, *, plan_task: str, check_task: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan_task = plan_task
        self.check_task = check_task

    def execute(self, context: Context) -> None:
        if context["ti"].xcom_pull(task_ids=self.plan_task, key="plan_id") is None:
            raise AirflowFailException(f"nothing was planned: see the task {self.plan_task}")
        problems = context["ti"].xcom_pull(task_ids=self.check_task)
        if problems is None:
            raise AirflowFailException(f"{self.check_task} did not finish, so the results wait in the spool")
        if problems:
            raise AirflowFailException("\n".join(problems))
