"""`gpubench plan`: the next night's jobs and hours."""

import argparse
from datetime import datetime, time, timedelta
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from gpubench_ops.cli.command import FINE, Command, Context
from gpubench_ops.cli.date_option import date_option

if TYPE_CHECKING:
    from gpubench_ops.night.planning import Plan
    from gpubench_ops.records import Job


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--date", type=date_option, help="default: the first night that has not run yet")
    parser.add_argument("--host", help="which of the config's hosts this machine is")


def _job_document(job: "Job") -> dict[str, object]:
    return {
        "suite": job.name,
        "environment": job.environment.label,
        "model": job.model.name,
        "part": job.part,
        "flags": job.flags,
        "gpu": job.gpu.name,
        "pinned": job.pinned,
        "minutes": round((job.expected_s or 0) / 60, 2),
    }


def _text(plan: "Plan", window_hours: float) -> str:
    from gpubench_ops.reports.markdown import table

    def minutes(job: "Job") -> str:
        return f"{(job.expected_s or 0) / 60:.1f}"

    parts = []
    if plan.deferred:
        parts.append(table(["deferred", "why"], [(d.job.label, d.reason) for d in plan.deferred]))
    if plan.jobs:
        rows = [(j.label, j.gpu.name, "yes" * j.pinned, minutes(j)) for j in (*plan.builds, *plan.jobs)]
        parts.append(table(["job", "GPU", "pinned", "minutes"], rows))
    total = (
        f"{plan.host}, {plan.night}: {len(plan.jobs)} jobs in about {plan.hours:.1f} of {window_hours:g} hours;"
        f" {len(plan.deferred)} deferred."
    )
    return "\n\n".join([*parts, "\n".join([total, *plan.notes, *(f"Problem: {p}" for p in plan.problems)])])


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.night.host_state import read_host_state
    from gpubench_ops.night.planning import plan_night
    from gpubench_ops.night.standalone import warehouse_if_up
    from gpubench_ops.records import utc_now

    config, host = context.config, context.host
    today = config.night_of(utc_now())
    has_run = read_host_state(host).latest_night == today
    night = arguments.date or today + timedelta(days=has_run)
    as_of = datetime.combine(night, time(12), ZoneInfo(config.timezone))
    plan = plan_night(config, host, warehouse_if_up(config), as_of=as_of, resolve=False)
    window_hours = config.hosts[host].window_hours
    document = {
        "host": host,
        "night": night,
        "hours": round(plan.hours, 3),
        "window_hours": window_hours,
        "jobs": [_job_document(job) for job in (*plan.builds, *plan.jobs)],
        "deferred": [_job_document(deferral.job) | {"reason": deferral.reason} for deferral in plan.deferred],
        "problems": plan.problems,
        "notes": plan.notes,
    }
    context.show(document, _text(plan, window_hours))
    return FINE


COMMAND = Command("plan", "list the next night's jobs and hours", _add_arguments, _run)
