"""The operators that open and close a host's night."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException

from gpubench_ops.airflow.base import GpubenchOperator, moment_of
from gpubench_ops.config import Config, local_host
from gpubench_ops.records import Job, Purpose, utc_now

if TYPE_CHECKING:
    from gpubench_ops.workflow.host_session import HostSession


def stage_of(job: Job) -> str:
    """Which of a host's mapped tasks runs the job."""
    return "build" if job.suite == "build" else stage_name(job.gpu.name, job.suite, pinned=job.pinned)


def stage_name(gpu: str, suite: str, *, pinned: bool) -> str:
    return f"{gpu}.{suite}{'_pinned' if pinned else ''}"


class HostOperator(GpubenchOperator):
    def __init__(self, *, host: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.host = host

    def session(self, config: Config, context: Context, purpose: Purpose = Purpose.NIGHTLY) -> "HostSession":
        from gpubench_ops.workflow.host_session import HostSession
        from gpubench_ops.workflow.spool import spool_folder

        run = context["dag_run"]
        night = config.night_of(moment_of(context))
        return HostSession(
            config,
            local_host(config, self.host),
            f"{run.dag_id} {run.run_id}",
            night,
            purpose,
            spool_folder(),
        )


class PlanOperator(HostOperator):
    """Takes the host (`before`, `refresh`) and plans its night. Returns tickets by stage."""

    def __init__(self, *, suites: Sequence[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.suites = suites

    def work(self, config: Config, context: Context) -> dict[str, Any]:
        from gpubench_ops.workflow.night import warehouse_if_up
        from gpubench_ops.workflow.planning import plan_night
        from gpubench_ops.workflow.saved_plans import save_plan, ticket

        started = utc_now()
        session = self.session(config, context)
        session.open()
        session.begin_night()
        host = local_host(config, self.host)
        plan = plan_night(
            config,
            host,
            warehouse_if_up(config),
            as_of=moment_of(context),
            started=started,
            suites=self.suites,
        )
        plan.announce()
        plan_id = save_plan(plan)
        for problem in plan.problems:
            self.log.warning("%s", problem)
        self.log.info(
            "%d jobs, about %.1f hours; %d deferred", len(plan.jobs), plan.hours, len(plan.deferred)
        )
        stages = defaultdict(list)
        for job in (*plan.builds, *plan.jobs):
            stages[stage_of(job)].append(ticket(plan_id, job))
        context["ti"].xcom_push("plan_id", plan_id)
        return dict(stages)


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
        from gpubench_ops.warehouse import open_warehouse
        from gpubench_ops.workflow.saved_plans import read_plan
        from gpubench_ops.workflow.spool import load_spool
        from gpubench_ops.workflow.summary import store_and_summarise

        warehouse = open_warehouse(config.warehouse_url)
        if not self.plan_id:
            self.log.info("Loaded %d results", len(load_spool(warehouse)))
            return []
        summary = store_and_summarise(read_plan(self.plan_id), warehouse)
        self.log.info("%s\nReport: %s", summary.report.read_text(), summary.report)
        failures = [f"{result.job.label}: {result.status.value}" for result in summary.failures]
        return failures + [f"{job.label}: missing" for job in summary.missing]
