"""Small operators that only pass things between tasks. They run on the server."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseOperator, Context, conf
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from gpubench_ops.airflow.names import IDLE_KEY

if TYPE_CHECKING:
    from gpubench_ops.night.saved_plans import Ticket

_BLANK: "Ticket" = {"plan": "", "job": "", "label": "nothing to do"}


class PickOperator(BaseOperator):
    """One stage's part of a task's output. Airflow maps only over the whole of one."""

    def __init__(self, *, plan_task: str, stage: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan_task = plan_task
        self.stage = stage

    def execute(self, context: Context) -> list[Any]:
        picked = list((context["ti"].xcom_pull(task_ids=self.plan_task) or {}).get(self.stage, []))
        if not picked:
            self.log.info("%s has no work for %s, so its task is skipped.", self.plan_task, self.stage)
        return picked


class PickTicketsOperator(PickOperator):
    """A stage's tickets, one for each index of the task that is mapped over them."""

    def __init__(self, *, mapped_task: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.mapped_task = mapped_task

    def execute(self, context: Context) -> list[Any]:
        run = context["dag_run"]
        found = context["ti"].get_task_states(run.dag_id, task_ids=[self.mapped_task], run_ids=[run.run_id])
        indexes = {
            key.removeprefix(f"{self.mapped_task}_"): s for key, s in found.get(run.run_id, {}).items()
        }
        states = {int(index): state for index, state in indexes.items() if index.isdecimal()}
        removed = {index for index, state in states.items() if state == "removed"}
        return laid_out(super().execute(context), len(states), removed, conf.getint("core", "max_map_length"))


def laid_out(
    tickets: Sequence["Ticket"], existing: int, removed: Collection[int], most: int
) -> list["Ticket"]:
    """Gives each ticket an index that Airflow will run. Past `most` indexes, tickets share one.

    In a run that is used again, Airflow removes the indexes that a shorter list lacks, and never runs them again.
    So the list does not shrink, and an index that is removed already gets a blank.
    """
    free = [index for index in range(most) if index not in removed]
    size = max(1, -(-len(tickets) // len(free)))
    placed = {}
    for index, start in zip(free, range(0, len(tickets), size), strict=False):
        placed[index], *more = tickets[start : start + size]
        if more:
            label = f"{placed[index]['label']} and {len(more)} more"
            placed[index] = {**placed[index], "label": label, "more": [ticket["job"] for ticket in more]}
    return [placed.get(index, _BLANK) for index in range(max(existing, max(placed, default=-1) + 1))]


class ShowFailuresOperator(BaseOperator):
    """Turns the run red if a job failed or never answered, or if there was no plan. It skips if nothing could run."""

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
        if why := context["ti"].xcom_pull(task_ids=self.plan_task, key=IDLE_KEY):
            self.log.info("Skipped: %s", why)
            raise AirflowSkipException(why)
