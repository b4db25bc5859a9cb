"""How a task with a driver verdict ends."""

import logging

from airflow.sdk import Context
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from gpubench_ops.airflow.names import VERDICT_KEY
from gpubench_ops.records.change import Comparison

log = logging.getLogger(__name__)


def finish_with(verdict: Comparison, context: Context, *, is_ours: bool = True) -> str:
    """Prints and links the verdict, and returns its id only if it shows the new side to be fine.

    A night that only writes a cancelled backfill's verdict is not at fault, so there the task is skipped.
    """
    from gpubench_ops.experiments.driver_verdicts import report_path
    from gpubench_ops.reports.driver_verdict import answer_line, driver_verdict_markdown

    log.info("%s\nReport: %s", driver_verdict_markdown(verdict), report_path(verdict))
    context["ti"].xcom_push(VERDICT_KEY, verdict.id)
    if verdict.gate.result != "pass":
        ending = AirflowFailException if is_ours else AirflowSkipException
        raise ending(f"{verdict.title}\n{answer_line(verdict)}")
    return str(verdict.id)
