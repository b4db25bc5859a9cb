"""Gives each of a night's jobs its control, if it needs one: the same recent build as before, or else last night's."""

from collections.abc import Mapping, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.analysis.attribution import changed_fields
from gpubench_ops.errors import JobFailed
from gpubench_ops.llama import kept
from gpubench_ops.llama.build.source import revision_of
from gpubench_ops.night.environments import Surveys
from gpubench_ops.night.same_programs import without_control
from gpubench_ops.records import Job, Point
from gpubench_ops.records.commits import same_commit
from gpubench_ops.records.control import Control, ControlPlan
from gpubench_ops.runner.registry import all_suites, runs_a_build
from gpubench_ops.warehouse.history import HISTORY_ID
from gpubench_ops.warehouse.loading import series_identity, series_key
from gpubench_ops.warehouse.tables.alerts import Watch
from gpubench_ops.warehouse.tables.results import Series

_SAME_CASE = ("host", "gpu", "environment", "variant", "suite", "model")  # but for its settings


def with_controls(session: Session, jobs: Sequence[Job], surveys: Surveys) -> list[Job]:
    return [_with_control(session, job, surveys) for job in jobs]


def _with_control(session: Session, job: Job, surveys: Surveys) -> Job:
    plans = _control_plans(session, job)
    if not (control := _control(job, plans, surveys)):
        return job
    survey = surveys.of(job)
    last = _settled_build(session, job, plans, survey)
    if last and same_commit(last, _tonights_build(job, survey)):
        return without_control(job)
    return job.replace(control=control.replace(unless_as_at=last))


def _tonights_build(job: Job, survey: Mapping[str, str]) -> str:
    return job.revision.commit if job.revision else survey.get("build", "")


def _settled_build(
    session: Session, job: Job, plans: Mapping[Point, ControlPlan], survey: Mapping[str, str]
) -> str | None:
    """Returns the build of the case's last night, if the machine is the same and no series has a question open."""
    last_night = max(plan.night for plan in plans.values())
    current = [plan for plan in plans.values() if plan.night == last_night]
    builds = {next(iter(plan.candidates), None) for plan in current}
    if len(builds) > 1 or any(one.is_unsettled or changed_fields(one.machine, survey) for one in current):
        return None
    keys = [series_key(job, point) for point in job.points]
    watches = select(Watch.next_step).join(Series, Watch.series_id == HISTORY_ID).where(Series.key.in_(keys))
    steps = list(session.scalars(watches))
    return builds.pop() if steps and not any(steps) else None


def _control_plans(session: Session, job: Job) -> dict[Point, ControlPlan]:
    """A case that was never paired, as when its preset was edited, takes those of the model's other cases."""
    if job.source_error or not (all_suites()[job.suite].has_control and runs_a_build(job)):
        return {}
    points = {series_key(job, point): point for point in job.points if point.watched}
    query = (
        select(Series, Watch.control_plan)
        .join(Watch, Watch.series_id == HISTORY_ID)
        .where(Watch.control_plan.is_not(None))
    )
    rows = session.execute(query.where(Series.key.in_(points)))
    own = {points[series.key]: ControlPlan.model_validate(plan) for series, plan in rows}
    if not points or any(plan.was_paired for plan in own.values()):
        return own
    identity = series_identity(job, job.points[0])
    query = query.where(*(getattr(Series, name) == identity[name] for name in _SAME_CASE))
    others = [
        (series, ControlPlan.model_validate(plan))
        for series, plan in session.execute(query.where(Series.key.not_in(points)))
    ]
    found = {}
    for point in points.values():
        alike = (
            (plan.night, series.test == point.test, plan)
            for series, plan in others
            if series.metric == point.metric
        )
        if nearest := max(alike, key=lambda one: one[:2], default=None):
            found[point] = _inherited(nearest[2], own.get(point))
    return found or own


def _inherited(plan: ControlPlan, own: ControlPlan | None) -> ControlPlan:
    """The series' own builds come last, for when the other's are no longer to be had."""
    return plan.replace(
        candidates=(*plan.candidates, *(own.candidates if own else ())),
        expectation=plan.expectation.replace(difference=0, fewest_pairs=2),
    )


def _control(job: Job, plans: dict[Point, ControlPlan], surveys: Surveys) -> Control | None:
    """A case's points share their processes, so its control moves on when any needs that, and none is unsettled."""
    if not plans:
        return None
    last_night = max(plan.night for plan in plans.values())
    current = [plan for plan in plans.values() if plan.night == last_night]
    deciding = [plan for plan in current if plan.is_unsettled] or current
    survey, present = surveys.of(job), list(dict.fromkeys(plan.control for plan in deciding))
    # On a new machine only last night's build shows the step that the user feels.
    stays = len(present) == 1 and not any(changed_fields(plan.machine, survey) for plan in deciding)
    builds = [
        *(present if stays else ()),
        *(build for plan in current for build in plan.candidates),
        *present,
    ]
    unusable = {build for plan in current for build in plan.unusable}
    for build in (build for build in dict.fromkeys(builds) if build and build not in unusable):
        if same_commit(build, _tonights_build(job, survey)):
            return None  # there is nothing to tell apart
        try:
            revision = revision_of(job.revision.source, build) if job.revision else None
        except JobFailed:
            continue
        if revision or kept.has_copy(job.environment, build):
            expectations = [
                (point, o.expectation if o.control == build else o.expectation.replace(difference=0))
                for point in job.points
                if (o := plans.get(point))
            ]
            return Control(build=build, revision=revision, expectations=expectations)
    return None
