"""Memory formulas, and "will it fit?"."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, field_validator

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory.flags import asked_run, described
from gpubench_ops.llama.memory.sweep import Sweep
from gpubench_ops.llama.memory_fit import Fit, will_it_fit
from gpubench_ops.llama.memory_sizes import KV_TYPES
from gpubench_ops.llama.settings import Settings
from gpubench_ops.records import content_id
from gpubench_ops.suites.vram_sweep.plot import plot_svg
from gpubench_ops.suites.vram_sweep.storing import latest_batch_sweep_ids, read_batch_sweep
from gpubench_ops.warehouse.memory_sweeps import latest_sweeps
from gpubench_ops.warehouse.paging import page_of
from gpubench_ops.web.visit import PageNumber, Visiting

router = APIRouter()

_FITS_A_PAGE = 4


class FitQuery(BaseModel):
    sweep: str = ""
    context: int = 8192
    ubatch: int = 512
    kv_type: str = "f16"
    parallel: int | None = None
    server: bool = False
    preset: str = ""
    budget_gb: float | None = None  # as a card is sold: 1,024 MiB each
    page: PageNumber = 1

    @field_validator("budget_gb", "parallel", mode="before")
    @classmethod
    def _blank_is_none(cls, typed: object) -> object:
        return None if typed == "" else typed

    @property
    def budget(self) -> float | None:
        return None if self.budget_gb is None else 1024 * self.budget_gb


def _answer(
    question: FitQuery, sweeps: dict[str, list[Sweep]], presets: dict[str, Settings]
) -> tuple[str, Fit]:
    """Returns the run that the form and its preset come to, in words, and its memory."""
    if not (own := sweeps.get(question.sweep)):
        raise InputError("that model has no recent sweep; choose another")
    if question.preset and question.preset not in presets:
        raise InputError("that preset is no longer in the config; choose another")
    sizes = question.context, question.ubatch, question.kv_type, question.parallel
    run = asked_run(*sizes, question.server, presets.get(question.preset, {}))
    newest = max(own, key=lambda sweep: sweep.night)
    fit = will_it_fit(
        newest.calibration.layout,
        run,
        own,
        budget_mib=question.budget,
        environment=newest.environment,
        host=newest.host,
    )
    plain = asked_run(*sizes, question.server, {})
    fields = {"context": "context", "n_ubatch": "ubatch", "cache_types": "KV type", "sequences": "slots"}
    if changed := [label for name, label in fields.items() if getattr(run, name) != getattr(plain, name)]:
        fit = fit.replace(
            notes=(f"the preset sets the {', '.join(changed)}, in place of the form's", *fit.notes)
        )
    return described(run), fit


@router.get("/vram")
def vram(visit: Visiting, question: Annotated[FitQuery, Query()]) -> Response:
    presets: dict[str, Settings] = {
        f"{name}: {' '.join(f'{flag}={value}' for flag, value in flags.items())}": flags
        for name, preset in (visit.config.presets if visit.config else {}).items()
        for flags in filter(None, preset.combinations())
    }
    sweeps: dict[str, list[Sweep]] = {}
    with visit.warehouse.reading() as session:
        for sweep in latest_sweeps(session):
            sweeps.setdefault(content_id(*sweep.place, sweep.model)[:12], []).append(sweep)
        listed = page_of(latest_batch_sweep_ids(session), question.page, _FITS_A_PAGE)
        fits = [read_batch_sweep(session, result_id) for result_id in listed.items]
    run = answer = problem = None
    try:
        run, answer = _answer(question, sweeps, presets) if question.sweep else (None, None)
    except InputError as error:
        problem = str(error)
    return visit.page(
        "vram.html",
        question=question,
        sweeps={key: max(own, key=lambda sweep: sweep.night) for key, own in sweeps.items()},
        presets=presets,
        kv_types=KV_TYPES,
        run=run,
        answer=answer,
        problem=problem,
        listed=listed,
        fits=[
            (fit, fit.assessment.formula and plot_svg(fit.assessment, fit.assessment.formula, "memory"))
            for fit in fits
        ],
    )
