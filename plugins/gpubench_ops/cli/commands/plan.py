"""`gpubench plan`: the next night's jobs and hours."""

import argparse
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime, time, timedelta
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from gpubench_ops.cli.command import FINE, Context, Subcommand
from gpubench_ops.cli.date_option import date_option

if TYPE_CHECKING:
    from gpubench_ops.night.planning import Plan
    from gpubench_ops.records import Job

_MOST_JOBS = 30  # that are listed one by one


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--date", type=date_option, help="default: the first night that has not run yet")
    parser.add_argument("--host", help="which of the config's hosts this machine is")
    parser.add_argument("--all", action="store_true", help="list every job and every deferred case")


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


def _minutes(jobs: Sequence["Job"]) -> str:
    return f"{sum(job.expected_s or 0 for job in jobs) / 60:.1f}"


def _jobs_table(jobs: Sequence["Job"], *, in_full: bool) -> str:
    from gpubench_ops.reports.markdown import table

    if in_full:
        rows = [(job.label, job.gpu.name, "yes" * job.pinned, _minutes([job])) for job in jobs]
        return table(["job", "GPU", "pinned", "minutes"], rows)
    groups: dict[str, list[Job]] = defaultdict(list)
    for job in jobs:
        groups[job.environment.label].append(job)
    counts = [
        (
            name,
            ", ".join(f"{count} {suite}" for suite, count in Counter(job.name for job in own).items()),
            str(len({job.model.name for job in own if job.suite})),
            _minutes(own),
        )
        for name, own in groups.items()
    ]
    return table(["environment", "jobs", "models", "minutes"], counts)


def _text(plan: "Plan", window_hours: float, *, in_full: bool) -> str:
    from gpubench_ops.reports.markdown import table

    deferred = [(one.job.label, one.reason) for one in plan.deferred] if in_full else plan.deferred_in_brief()
    lists_jobs = in_full or len(plan.jobs) <= _MOST_JOBS
    parts = [table(["deferred", "why"], deferred)] if deferred else []
    parts += [_jobs_table([*plan.builds, *plan.jobs], in_full=lists_jobs)] if plan.jobs else []
    total = (
        f"{plan.host}, {plan.night}: {len(plan.jobs)} jobs in about {plan.hours:.1f} of {window_hours:g} hours;"
        f" {len(plan.deferred)} deferred."
    )
    total += " --all lists each." * (not lists_jobs or len(deferred) < len(plan.deferred))
    lines = [total, *plan.turn.in_words, *plan.turn.advice, *plan.notes]
    return "\n\n".join([*parts, "\n".join([*lines, *(f"Problem: {p}" for p in plan.problems)])])


def _run(arguments: argparse.Namespace, context: Context) -> int:
    from gpubench_ops.experiments.standalone import warehouse_if_up
    from gpubench_ops.night.host_state import read_host_state
    from gpubench_ops.night.planning import plan_night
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
        "turn_nights": plan.turn.nights,
        "uncovered": plan.turn.uncovered,
        "suggested_pins": plan.turn.pins,
        "problems": plan.problems,
        "notes": plan.notes,
    }
    context.show(document, _text(plan, window_hours, in_full=arguments.all))
    return FINE


COMMAND = Subcommand("plan", "list the next night's jobs and hours", _add_arguments, _run)
