"""An operator per suite, and one for builds."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from gpubench_ops.airflow.base import GpubenchOperator, airflow_url, is_backfill, moment_of, run_name
from gpubench_ops.airflow.links import ResultLink
from gpubench_ops.airflow.names import JOB_KEY, RESULT_KEY
from gpubench_ops.config import Config, local_host
from gpubench_ops.host.supervisor import cancelled
from gpubench_ops.records import Job, Purpose, Result, Status
from gpubench_ops.reports.links import dashboard_link

if TYPE_CHECKING:
    from gpubench_ops.night.saved_plans import Ticket


class JobOperator(GpubenchOperator):
    """Measures, and leaves the results in the host's spool for a QualityCheckOperator.

    :param job: one of a PlanOperator's tickets. Without it, the operator plans a manual run of its suite.
    :param host: for a manual run, the configured host; needed only where there are several.
    :param environments: for a manual run, patterns of the environments to use; all by default.
    :param models: for a manual run, GGUF files or patterns of model names; all by default.
    """

    suite: str
    template_fields: Sequence[str] = ("job", "host", "environments", "models")
    operator_extra_links = (ResultLink(),)

    def __init__(
        self,
        *,
        job: "Ticket | None" = None,
        host: str | None = None,
        environments: Sequence[str] = (),
        models: Sequence[str] = (),
        suite: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.job = job
        self.host = host
        self.environments = environments
        self.models = models
        self.suite = suite or self.suite

    def render_template_fields(self, context: Context, jinja_env: Any = None) -> None:
        # A ticket holds a model's name, which is text and never a template.
        if not isinstance(self.job, dict):
            super().render_template_fields(context, jinja_env)

    def work(self, config: Config, context: Context) -> None:
        from gpubench_ops.experiments.control import run_planned
        from gpubench_ops.night.host_session import host_held_for, host_taken
        from gpubench_ops.night.progress import Progress
        from gpubench_ops.night.saved_plans import progress_at
        from gpubench_ops.night.spool import spool_folder

        jobs = self.planned_jobs(config, context)[0] if self.job else self._manual_jobs(config)
        host = jobs[0].host if jobs else local_host(config, self.host)
        results: list[Result] = []
        progress = progress_at(self.job) if self.job else Progress(jobs)
        with (
            host_held_for(config, jobs[0], run_name(context), spool_folder())
            if self.job
            else host_taken(config, host, Purpose.MANUAL, spool_folder())
        ):
            for job in (job for job in jobs if not (results and cancelled.is_set())):
                progress.begin(job)
                results += run_planned(
                    job, spool_folder(), idle_wait_s=60 * config.hosts[host].idle_wait_minutes
                )
                progress.end(job, results)
        finish_as(results, context)

    def planned_jobs(self, config: Config, context: Context) -> tuple[list[Job], bool]:
        """Returns the ticket's jobs, and whether this is a second try at them."""
        from gpubench_ops.night.saved_plans import as_configured_now, redeem

        assert self.job
        context["job_label"] = self.job["label"]  # type: ignore[typeddict-unknown-key]
        if not self.job["job"]:
            raise AirflowSkipException("an earlier use of this run had more jobs than this one")
        jobs, again = redeem(self.job, context["ti"].try_number)
        if is_backfill(context) and jobs[0].purpose is not Purpose.BACKFILL:
            raise AirflowSkipException("this job is left over from the date's own night")
        # Now, since Airflow takes nothing more from a task that it has ended.
        context["ti"].xcom_push(JOB_KEY, jobs[0].id)
        context["ti"].xcom_push(ResultLink().xcom_key, dashboard_link(f"jobs/{jobs[0].id}", airflow_url()))
        if again:
            self.need_todays_config()
            jobs = [as_configured_now(config, job, moment_of(context)) for job in jobs]
        return jobs, again

    def _manual_jobs(self, config: Config) -> Sequence[Job]:
        from gpubench_ops.night.good_outputs import for_a_manual_run
        from gpubench_ops.night.manual import ManualRequest, plan_request

        self.need_todays_config()
        request = ManualRequest([self.suite], self.models, self.environments)
        return for_a_manual_run(config, plan_request(config, local_host(config, self.host), request).jobs)


def finish_as(results: Sequence[Result], context: Context) -> None:
    """Ends the task as its results went: failed, skipped if none was measured, or else successful."""
    from gpubench_ops.night.running import fails_the_run, final_results

    outcomes = final_results(results)
    if outcomes and not cancelled.is_set():  # Airflow takes no more from a task that it has ended
        context["ti"].xcom_push(RESULT_KEY, outcomes[-1].id)
    lines = [f"{r.job.label}: {r.in_words}" for r in outcomes if r.status is not Status.OK]
    if any(map(fails_the_run, outcomes)):
        raise AirflowFailException("\n".join(lines))
    if len(lines) == len(outcomes):  # deferred, or a known failure
        raise AirflowSkipException("\n".join(lines) or "there is nothing to run")


class BuildOperator(JobOperator):
    """Builds an environment's llama.cpp, or finds it in the cache."""

    suite = "build"

    def _manual_jobs(self, config: Config) -> Sequence[Job]:
        from gpubench_ops.night.environments import builds_now

        return builds_now(config, local_host(config, self.host), self.environments or ("*",))


class LoadTimeOperator(JobOperator):
    suite = "load_time"


class GdnOperator(JobOperator):
    suite = "gdn"


class OutputOperator(JobOperator):
    suite = "output"


class ServerOperator(JobOperator):
    suite = "server"


class LlamaMemoryOperator(JobOperator):
    suite = "llama_memory"


class VramSweepOperator(JobOperator):
    suite = "vram_sweep"


class QuantizationOperator(JobOperator):
    suite = "quantization"


class CommandOperator(JobOperator):
    suite = "command"


class ConvDatasetOperator(JobOperator):
    suite = "conv"


def operator_for(suite: str) -> type[JobOperator]:
    """Returns a suite's own operator, or else the general one."""
    return next(
        (operator for operator in JobOperator.__subclasses__() if operator.suite == suite), JobOperator
    )
