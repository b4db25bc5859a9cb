"""Results: their samples, fingerprint, traces and logs."""

import shlex
from datetime import date
from typing import Annotated

from fastapi import APIRouter, Form, Response
from sqlalchemy import select
from sqlalchemy.orm import Session

from gpubench_ops.alerts import triage
from gpubench_ops.alerts.detection import analyse
from gpubench_ops.alerts.view import triage_of_result
from gpubench_ops.analysis.attribution import changed_fields
from gpubench_ops.errors import InputError
from gpubench_ops.records.result import Run
from gpubench_ops.reports.processes import process_names
from gpubench_ops.warehouse import catalogue
from gpubench_ops.warehouse.history import read_fingerprint
from gpubench_ops.warehouse.paging import read_page
from gpubench_ops.warehouse.results import StoredResult, read_log, read_result
from gpubench_ops.warehouse.tables.results import ResultRow
from gpubench_ops.web.charts import trace_chart
from gpubench_ops.web.forms import note_of
from gpubench_ops.web.visit import PageNumber, RowNumber, Visit, Visiting, Words, download, found

router = APIRouter()

_HINT = "A task's result arrives when its host's quality check has run."
_LOG_END = 200_000  # characters of each end that a page shows


def _stored(session: Session, result_id: str) -> StoredResult:
    return found(read_result(session, result_id), f"The warehouse has no result {result_id}. {_HINT}")


@router.get("/results")
def all_results(visit: Visiting, q: Words = "", night: date | None = None, page: PageNumber = 1) -> Response:
    with visit.warehouse.reading() as session:
        listed = read_page(session, catalogue.find_results(q, night), page)
        fingerprints = catalogue.read_fingerprints(session, (row.fingerprint_id for row in listed.items))
        excluded = catalogue.exclusions(session, (row.id for row in listed.items))
        return visit.page(
            "result_list.html", q=q, night=night, listed=listed, fingerprints=fingerprints, excluded=excluded
        )


@router.get("/jobs/{job_id}")
def of_job(visit: Visiting, job_id: str) -> Response:
    latest = select(ResultRow.id).filter_by(job_id=job_id).order_by(ResultRow.finished_at.desc()).limit(1)
    with visit.warehouse.reading() as session:
        return visit.redirect(
            "results", found(session.scalar(latest), f"This job has no result yet. {_HINT}")
        )


@router.get("/results/{result_id}/log")
def telling_log(visit: Visiting, result_id: str) -> Response:
    """The log of the process that failed, or else of the last. With no log, the result says why it failed."""
    with visit.warehouse.reading() as session:
        runs, kept = _stored(session, result_id).result.runs, catalogue.log_names(session, result_id)
    logged = [(run.status.is_failure, position) for position, run in enumerate(runs) if run.log in kept]
    return visit.redirect("results", result_id, *(("logs", max(logged)[1]) if logged else ()))


def _most_telling(runs: dict[int, Run]) -> int | None:
    """The one that failed, or else the one that took the most memory."""
    return max(
        runs, key=lambda i: (runs[i].status.is_failure, runs[i].telemetry.peak_vram_mib or 0), default=None
    )


@router.get("/results/{result_id}")
def one_result(visit: Visiting, result_id: str, run: int | None = None) -> Response:
    return _result_page(visit, result_id, run)


def _result_page(
    visit: Visit, result_id: str, run: int | None, problem: str = "", reason: str = ""
) -> Response:
    with visit.warehouse.reading() as session:
        result = _stored(session, result_id).result
        own = session.get_one(ResultRow, result_id)
        previous = catalogue.previous_result(session, own)
        paired = [row for row in catalogue.experiment_of(session, own) if row.pair is not None]
        # The result that pools a night's processes is made in an instant, once they have all run.
        timed = paired if paired and own.pair is None else [own]
        before = read_fingerprint(session, previous.fingerprint_id) if previous else {}
        rows = catalogue.measurement_rows(session, result_id)
        traced = {position: one for position, one in enumerate(result.runs) if one.telemetry.trace}
        shown = run if run in traced else _most_telling(traced)
        return visit.page(
            "result.html",
            400 if problem else 200,
            problem=problem,
            reason=reason,
            started_at=timed[0].started_at,
            took_s=(timed[-1].finished_at - timed[0].started_at).total_seconds(),
            paired=paired,
            builds=catalogue.read_fingerprints(session, (row.fingerprint_id for row in paired)),
            names=process_names(result),
            result=result,
            measurements=list(zip(result.measurements, rows, strict=True)),
            excluded=next((row.excluded for row in rows if row.excluded), None),
            triage=triage_of_result(session, result_id),
            previous=previous,
            changed=changed_fields(before, result.fingerprint.flat()),
            logs=catalogue.log_names(session, result_id),
            shown=shown,
            chart=None if shown is None else trace_chart(traced[shown].telemetry),
        )


@router.get("/results/{result_id}/logs/{position}")
def log(visit: Visiting, result_id: str, position: RowNumber, whole: bool = False) -> Response:
    with visit.warehouse.reading() as session:
        result = _stored(session, result_id).result
        run = found(dict(enumerate(result.runs)).get(position), f"This result has no process {position}.")
        text = found(read_log(session, result_id, run.log or ""), "No log of this process was kept.")
    if whole:
        return download(text, run.log or "", "text/plain")
    if (left_out := len(text) - 2 * _LOG_END) > 0:
        text = (
            f"{text[:_LOG_END]}\n\n[{left_out:,} characters are only in the download]\n\n{text[-_LOG_END:]}"
        )
    name = process_names(result)[position]
    return visit.page(
        "log.html", result=result, run=run, name=name, command=shlex.join(run.command), text=text
    )


@router.post("/results/{result_id}/exclude")
def exclude(visit: Visiting, result_id: str, reason: Annotated[str, Form()] = "") -> Response:
    try:
        if not (note := note_of(reason)):
            raise InputError("say why this result is to be excluded")
        with visit.warehouse.writing() as session:
            whole_id = triage.exclude(session, result_id, note, visit.visitor.name)
    except InputError as error:
        return _result_page(visit, result_id, None, str(error), reason)
    analyse(visit.warehouse, visit.settings)
    return visit.redirect("results", whole_id)


@router.post("/results/{result_id}/include")
def include(visit: Visiting, result_id: str) -> Response:
    with visit.warehouse.writing() as session:
        whole_id = triage.include(session, result_id, None, visit.visitor.name)
    analyse(visit.warehouse, visit.settings)
    return visit.redirect("results", whole_id)


@router.get("/results/{result_id}/exclude")
@router.get("/results/{result_id}/include")
def after_a_login(visit: Visiting) -> Response:
    return visit.back_to_form()
