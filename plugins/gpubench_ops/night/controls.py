"""Gives each of a night's jobs its control: the same earlier build as before, for as long as that runs."""

from collections import Counter
from collections.abc import Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.alerts.lifecycle import ACCEPTED
from gpubench_ops.errors import JobFailed
from gpubench_ops.llama import kept
from gpubench_ops.llama.build.source import revision_of
from gpubench_ops.night.environments import Surveys
from gpubench_ops.records import Job, Point, Status
from gpubench_ops.records.commits import same_commit
from gpubench_ops.records.control import Control, Outlook
from gpubench_ops.runner.registry import all_suites, runs_a_build
from gpubench_ops.warehouse.history import HISTORY_ID
from gpubench_ops.warehouse.loading import series_key
from gpubench_ops.warehouse.tables.alerts import Alert, AlertMember, Watch
from gpubench_ops.warehouse.tables.results import ResultRow, Series


def with_controls(session: Session, jobs: Sequence[Job], surveys: Surveys) -> list[Job]:
    return [job.replace(control=_control(job, _outlooks(session, job), surveys)) for job in jobs]


def with_accepted_output(session: Session, jobs: Sequence[Job]) -> list[Job]:
    """Holds a case whose changed output somebody has accepted to that output, in place of its reference."""
    query = (
        select(ResultRow.case, ResultRow.job_id)
        .join(AlertMember, AlertMember.bad_result_id == ResultRow.id)
        .join(Alert)
        .where(Alert.state == ACCEPTED, AlertMember.status == Status.WRONG_OUTPUT.value)
        .where(AlertMember.resolved_date.is_(None), AlertMember.lapsed.is_(None))
    )
    accepted = dict(session.execute(query.order_by(ResultRow.night)).all())
    return [
        job.replace(references=[accepted[job.case], job.case]) if job.case in accepted else job
        for job in jobs
    ]


def _outlooks(session: Session, job: Job) -> dict[Point, Outlook]:
    if job.source_error or not (all_suites()[job.suite].has_control and runs_a_build(job)):
        return {}
    points = {series_key(job, point): point for point in job.points if point.watched}
    query = (
        select(Series.key, Watch.outlook)
        .join(Watch, Watch.series_id == HISTORY_ID)
        .where(Series.key.in_(points))
    )
    return {
        points[key]: Outlook.model_validate(outlook) for key, outlook in session.execute(query) if outlook
    }


def _control(job: Job, outlooks: dict[Point, Outlook], surveys: Surveys) -> Control | None:
    """A case's points share their processes, so a build that fails on one of them is the control of none."""
    unusable = {build for outlook in outlooks.values() for build in outlook.unusable}
    present = Counter(outlook.control for outlook in outlooks.values() if outlook.control)
    # Those whose control has just failed know best which build came before that.
    ranked = sorted(outlooks.values(), key=lambda outlook: bool(outlook.control))
    builds = [
        *(build for build, _ in present.most_common()),
        *(b for outlook in ranked for b in outlook.candidates),
    ]
    for build in (build for build in dict.fromkeys(builds) if build not in unusable):
        tonight = job.revision.commit if job.revision else surveys.of(job).get("build", "")
        if same_commit(build, tonight):
            return None  # there is nothing to tell apart
        try:
            revision = revision_of(job.revision.source, build) if job.revision else None
        except JobFailed:
            continue
        if revision or kept.has_copy(job.environment, build):
            expectations = [
                (point, o.expectation if o.control == build else o.expectation.replace(difference=0))
                for point in job.points
                if (o := outlooks.get(point))
            ]
            return Control(build=build, revision=revision, expectations=expectations)
    return None
