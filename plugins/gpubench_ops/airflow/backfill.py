"""What the nightly DAG does in a run of Airflow's Backfill form."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context, Param
from airflow.sdk.exceptions import AirflowSkipException

from gpubench_ops.airflow.base import (
    GpubenchOperator,
    come_back_later,
    is_backfill,
    moment_of,
    patterns_in,
    patterns_param,
    run_name,
)
from gpubench_ops.airflow.job_operators import JobOperator, finish_as
from gpubench_ops.airflow.links import VerdictLink
from gpubench_ops.airflow.verdicts import finish_with
from gpubench_ops.config import Config
from gpubench_ops.records import content_id

if TYPE_CHECKING:
    from gpubench_ops.night.planning import Plan
    from gpubench_ops.warehouse import Warehouse

_LISTS = ("hosts", "environments", "suites", "models")


def backfill_params() -> dict[str, Param]:
    return {
        "driver": Param(
            None,
            type=["null", "string"],
            title="Backfill: expected driver",
            description="Only environments whose driver has this version. If none has, the run stops.",
        ),
        "environments": patterns_param("Backfill: environments", "Patterns, one to a line. Default: all."),
        "models": patterns_param(
            "Backfill: models", "Patterns, such as * for all. Default: the pinned ones."
        ),
        "suites": patterns_param("Backfill: suites", "Names. Default: those in the config."),
        "hosts": patterns_param("Backfill: hosts", "Patterns. Default: all."),
    }


def _wait_for_other_runs(host: str) -> None:
    from gpubench_ops.night.host_state import read_host_state

    if ahead := read_host_state(host).ahead_of_backfills:
        raise come_back_later(ahead.since)


def plan_date(config: Config, host: str, context: Context, suites: Sequence[str]) -> "Plan":
    from gpubench_ops.experiments.backfill.closing import open_date
    from gpubench_ops.experiments.backfill.planning import WrongDriver, plan_backfill
    from gpubench_ops.experiments.choice import Choice
    from gpubench_ops.home import state_folder
    from gpubench_ops.warehouse import open_warehouse

    _wait_for_other_runs(host)
    warehouse, as_of = open_warehouse(config), moment_of(context)
    typed = {name: patterns_in(context, name) for name in _LISTS}
    driver = (context["params"].get("driver") or "").strip() or None
    choice = Choice(**typed | {"suites": typed["suites"] or tuple(suites)}, driver=driver)
    # A reused run keeps its parameters unless the form overrides them, and a task cannot tell which happened.
    agreed_before = state_folder("backfills") / content_id(host, run_name(context), dict(choice))
    try:
        backfill = plan_backfill(config, host, warehouse, as_of=as_of, choice=choice)
        if driver:
            agreed_before.touch()
    except WrongDriver as error:
        if not agreed_before.exists():
            raise WrongDriver(
                f"{error}. If you did not type it, the run has it from an earlier backfill:"
                ' tick "Override parameters on existing runs" in the form'
            ) from None
        backfill = plan_backfill(config, host, warehouse, as_of=as_of, choice=Choice(suites=tuple(suites)))
        backfill = backfill.noting(f"The parameters of the earlier backfill for {driver} were ignored.")
    open_date(warehouse, run_name(context), backfill.date)
    return backfill.plan


class BackfillOperator(JobOperator):
    """Measures one ticket of a backfill, of any suite. It gives way to every other run, and then goes on."""

    suite = "backfill"

    def work(self, config: Config, context: Context) -> None:
        from gpubench_ops.experiments.backfill.closing import revise_date
        from gpubench_ops.experiments.backfill.planning import GaveWay, run_backfill_job
        from gpubench_ops.experiments.standalone import warehouse_if_up
        from gpubench_ops.night.host_session import host_held_for
        from gpubench_ops.night.spool import spool_folder
        from gpubench_ops.records import utc_now

        jobs, again = self.planned_jobs(config, context)
        _wait_for_other_runs(jobs[0].host)
        warehouse, results = warehouse_if_up(config), []
        revise = partial(revise_date, warehouse, run_name(context)) if warehouse else lambda _: None
        try:
            with host_held_for(config, jobs[0], run_name(context), spool_folder()):
                for job in jobs:
                    results += run_backfill_job(config, warehouse, job, again=again, on_survey=revise)
        except GaveWay:
            raise come_back_later(utc_now()) from None
        finish_as(results, context)


class DriverVerdictOperator(GpubenchOperator):
    """Ends every run. The last run of a backfill writes its verdict; if that never ran, the next night does.

    :param plan_tasks: the id of each host's PlanOperator, so that the verdict can name a host that planned nothing.
    """

    operator_extra_links = (VerdictLink(),)

    def __init__(self, *, plan_tasks: Mapping[str, str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan_tasks = plan_tasks or {}

    def work(self, config: Config, context: Context) -> str:
        from gpubench_ops.experiments.backfill.closing import close_backfill, driver_verdict_of, finish_date
        from gpubench_ops.warehouse import open_warehouse

        warehouse, run = open_warehouse(config), run_name(context)
        if is_backfill(context) and self.plan_tasks:
            self._note_unplanned(config, warehouse, context)
        waiting = finish_date(warehouse, run)
        if is_backfill(context) and run not in waiting and (written := driver_verdict_of(warehouse, run)):
            return finish_with(written, context)  # the task was cleared, and nothing was measured since
        if not waiting:
            raise AirflowSkipException("no backfill waits for a verdict")
        finished = [name.partition(" ")[2] for name, is_finished in waiting.items() if is_finished]
        if left := _runs_left(context, [context["dag_run"].run_id, *finished]):
            raise AirflowSkipException(f"{left} more runs are to come; the last one writes the verdict")
        verdict = close_backfill(config, warehouse)
        if verdict is None:
            raise AirflowSkipException("another run has written the verdict")
        return finish_with(verdict, context, is_ours=is_backfill(context))

    def _note_unplanned(self, config: Config, warehouse: "Warehouse", context: Context) -> None:
        from gpubench_ops.experiments.backfill.closing import open_date
        from gpubench_ops.experiments.backfill.planning import BackfillDate

        run, night = context["dag_run"], config.night_of(moment_of(context))
        tasks = list(self.plan_tasks.values())
        states = context["ti"].get_task_states(run.dag_id, task_ids=tasks, run_ids=[run.run_id])[run.run_id]
        for host, task in self.plan_tasks.items():
            if states.get(task) != "success":
                day = BackfillDate(host=host, night=night, targets=(), is_planned=False)
                open_date(warehouse, run_name(context), day)


def _runs_left(context: Context, finished: list[str]) -> int:
    """A task cannot see a backfill's range, but Airflow makes all its runs at the start.

    Runs that have reached this task do not count, or two that end together would each wait for the other.
    """
    count, dag_id = context["ti"].get_dr_count, context["dag_run"].dag_id
    while True:
        ending = count(dag_id, run_ids=finished, states=["running"])
        active = count(dag_id, states=["queued", "running"])
        if ending == count(dag_id, run_ids=finished, states=["running"]):
            return int(active - ending)
