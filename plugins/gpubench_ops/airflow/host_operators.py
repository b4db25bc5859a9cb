"""The operators that open and close a host's night."""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException

from gpubench_ops.airflow.backfill import plan_date
from gpubench_ops.airflow.base import GpubenchOperator, come_back_later, is_backfill, moment_of, run_name
from gpubench_ops.airflow.names import BUILD_STAGE, IDLE_KEY, backfill_stage, suite_stage
from gpubench_ops.config import Config, local_host
from gpubench_ops.records import Job, Purpose, Task, utc_now

if TYPE_CHECKING:
    from gpubench_ops.night.host_session import HostSession
    from gpubench_ops.night.planning import Plan


def _stage_of(job: Job, context: Context) -> str:
    """Which of a host's mapped tasks runs the job."""
    if is_backfill(context):
        return backfill_stage(job.gpu.name)
    return BUILD_STAGE if job.task is Task.BUILD else suite_stage(job.gpu.name, job.suite, pinned=job.pinned)


class HostOperator(GpubenchOperator):
    """:param host: the configured host; needed only where there are several."""

    def __init__(self, *, host: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.host = host

    def session(self, config: Config, context: Context) -> "HostSession":
        from gpubench_ops.night.host_session import HostSession
        from gpubench_ops.night.spool import spool_folder

        purpose = Purpose.BACKFILL if is_backfill(context) else Purpose.NIGHTLY
        host, night = local_host(config, self.host), config.night_of(moment_of(context))
        return HostSession(config, host, run_name(context), night, purpose, spool_folder())


class PlanOperator(HostOperator):
    """Takes the host (`before`, `refresh`) and plans its night, or a backfill's date. Returns tickets by stage.

    :param suites: only these suites; by default, those in the config.
    """

    def __init__(self, *, suites: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.suites = suites

    def work(self, config: Config, context: Context) -> dict[str, Any]:
        from gpubench_ops.night.saved_plans import save_plan, ticket

        host = local_host(config, self.host)
        if is_backfill(context):
            plan = plan_date(config, host, context, self.suites)
            if plan.jobs:  # a repeat does not even stop the model server
                self.session(config, context).open()
        else:
            plan = self._plan_night(config, host, context)
        plan_id = save_plan(plan)
        for note in plan.notes:
            self.log.info("%s", note)
        for problem in plan.problems:
            self.log.warning("%s", problem)
        stages = defaultdict(list)
        for job in (*plan.builds, *plan.jobs):
            stages[_stage_of(job, context)].append(ticket(plan_id, job))
        context["ti"].xcom_push("plan_id", plan_id)
        if not plan.jobs:
            context["ti"].xcom_push(IDLE_KEY, " ".join((*plan.notes, *plan.problems)) or "No job is due.")
        return dict(stages)

    def _plan_night(self, config: Config, host: str, context: Context) -> "Plan":
        from gpubench_ops.experiments.standalone import plan_with_what_is_up
        from gpubench_ops.night.planning import plan_night

        started = _window_opens(config, host, context)
        if utc_now() < started + timedelta(hours=config.hosts[host].window_hours):
            session = self.session(config, context)
            session.open()
            session.begin_night()
        plan = plan_with_what_is_up(
            config,
            partial(plan_night, config, host, as_of=moment_of(context), started=started, suites=self.suites),
        )
        plan.announce()
        self.log.info(
            "%d jobs, about %.1f hours; %d deferred", len(plan.jobs), plan.hours, len(plan.deferred)
        )
        return plan


def _window_opens(config: Config, host: str, context: Context) -> datetime:
    """A scheduled run that starts late still ends on time. A first night, and one that is asked for, start now."""
    from gpubench_ops.night.host_state import read_host_state

    run, state = context["dag_run"], read_host_state(host)
    if run.run_type != "scheduled" or run.clear_number or state.latest_night is None:
        return utc_now()
    window = timedelta(hours=config.hosts[host].window_hours)
    if state.paused and state.paused_until and state.paused_until < run.run_after + window:
        raise come_back_later(run.run_after)
    return run.run_after


class ReleaseHostOperator(HostOperator):
    """Gives the host back: runs its `after` command."""

    def work(self, config: Config, context: Context) -> None:
        session = self.session(config, context)
        session.close()
        if failed := [result.detail for result in session.results if result.status.is_failure]:
            raise AirflowFailException(str(failed[0]))


class QualityCheckOperator(GpubenchOperator):
    """Passes the host's spool through the quality gate into the warehouse, and writes the report.

    :param plan_id: a PlanOperator's XCom `plan_id`, to check the results against. Without it there is no report.
    :return: what should turn the run red. The task itself succeeds, so that failures are analysed too.
    """

    template_fields: Sequence[str] = ("plan_id",)

    def __init__(self, *, plan_id: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan_id = plan_id

    def work(self, config: Config, context: Context) -> list[str]:
        from gpubench_ops.night.report_head import head_of
        from gpubench_ops.night.retention import prune_after_night
        from gpubench_ops.night.saved_plans import read_plan
        from gpubench_ops.night.spool import load_spool, spool_problems
        from gpubench_ops.night.summary import store_and_summarise
        from gpubench_ops.warehouse import open_warehouse

        warehouse, faults = (
            open_warehouse(config),
            list(filter(None, [self.config_fault])),
        )
        if not self.plan_id:
            self.log.info("Loaded %d results", len(load_spool(warehouse)))
            return faults + spool_problems()
        summary = store_and_summarise(read_plan(self.plan_id), warehouse)
        if summary.plan.purpose is Purpose.NIGHTLY:
            prune_after_night(config, warehouse)
        self.log.info("%s\nReport: %s", head_of(summary.report), summary.report)
        faults += [f"{result.job.label}: {result.in_words}" for result in summary.failures]
        return faults + [f"{job.label}: missing" for job in summary.missing] + spool_problems()
