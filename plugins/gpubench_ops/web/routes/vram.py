"""Memory formulas, and "will it fit?"."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, field_validator

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory.fit import Fit, will_it_fit
from gpubench_ops.llama.memory.sizes import KV_TYPES, RunShape
from gpubench_ops.llama.memory.sweep import Sweep
from gpubench_ops.records import content_id
from gpubench_ops.suites.vram_sweep.storing import latest_batch_sweep_ids, read_batch_sweep
from gpubench_ops.warehouse.memory_sweeps import latest_sweeps
from gpubench_ops.warehouse.paging import page_of
from gpubench_ops.web.charts import formula_chart
from gpubench_ops.web.visit import PageNumber, Visiting

router = APIRouter()

_FITS_A_PAGE = 4


class Question(BaseModel):
    sweep: str = ""
    context: int = 8192
    ubatch: int = 512
    kv_type: str = "f16"
    parallel: int = 1
    budget_mib: float | None = None
    page: PageNumber = 1

    @field_validator("budget_mib", mode="before")
    @classmethod
    def _blank_is_none(cls, typed: object) -> object:
        return typed or None


def _answer(question: Question, sweeps: dict[str, Sweep]) -> Fit:
    if (sweep := sweeps.get(question.sweep)) is None:
        raise InputError("that model has no recent sweep; choose another")
    run = RunShape(question.context, question.ubatch, question.kv_type, question.parallel)
    where = {"environment": sweep.environment, "host": sweep.host}
    return will_it_fit(sweep.calibration.layout, run, [sweep], budget_mib=question.budget_mib, **where)


@router.get("/vram")
def vram(visit: Visiting, question: Annotated[Question, Query()]) -> Response:
    with visit.warehouse.reading() as session:
        sweeps = {content_id(s.host, s.gpu, s.environment, s.model)[:12]: s for s in latest_sweeps(session)}
        listed = page_of(latest_batch_sweep_ids(session), question.page, _FITS_A_PAGE)
        fits = [read_batch_sweep(session, result_id) for result_id in listed.items]
    answer = problem = None
    try:
        answer = _answer(question, sweeps) if question.sweep else None
    except InputError as error:
        problem = str(error)
    return visit.page(
        "vram.html",
        question=question,
        sweeps=sweeps,
        kv_types=KV_TYPES,
        answer=answer,
        problem=problem,
        listed=listed,
        fits=[
            (fit, fit.assessment.formula and formula_chart(fit.assessment, fit.assessment.formula))
            for fit in fits
        ],
    )
