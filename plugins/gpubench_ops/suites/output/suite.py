"""Holds a build's logits, batched and one token at a time, to each other and to a reference."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from gpubench_ops.errors import JobFailed
from gpubench_ops.llama.settings import Settings
from gpubench_ops.records import Environment, Job, Measurement, Metric, Model, Point, Purpose, Status
from gpubench_ops.records.commits import short
from gpubench_ops.records.facts import Facts
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.llama_runs import LlamaRuns
from gpubench_ops.runner.passage import passage, passage_params
from gpubench_ops.runner.suite import Case, Needs, Suite, SuiteSettings
from gpubench_ops.suites.output.judging import (
    BATCH,
    BOTH,
    DECODE,
    HARMLESS_KL,
    Check,
    Judgement,
    judge_output,
)
from gpubench_ops.suites.output.logits import Divergence, IncompleteLogits, Logits
from gpubench_ops.suites.output.references import Reference, References

KL_DIVERGENCE = Metric(
    name="kl_divergence",
    unit="nats",
    better="lower",
    quantity="output",
    min_change=HARMLESS_KL,
    repeats_exactly=True,
    has_limit=True,
)
# They describe what the divergence has judged. Watched too, they would tell one fault three times.
SAME_TOP_PCT = Metric(name="same_top_pct", unit="%", better="higher", quantity="output", watched=False)
PERPLEXITY = Metric(name="perplexity", unit="", better="lower", quantity="output", watched=False)

_PAST_ONE_UBATCH = 256
_COMPLAINT = re.compile(r"^.*(?:you need at least \d+ tokens|tokenizes to only|: failed to).*$", re.MULTILINE)


class OutputSettings(SuiteSettings):
    text: Path | None = None
    context: int = Field(512, ge=64, le=32768)
    ubatch: int = Field(256, ge=2)
    threads: PositiveInt | None = None
    max_kl_divergence: PositiveFloat | None = None
    repeats: int = Field(1, ge=1, le=100)  # has no effect: the same run gives the same logits

    @model_validator(mode="after")
    def _spans_two_ubatches(self) -> Self:
        if self.context <= self.ubatch:
            raise ValueError("`context` must be above `ubatch`: some faults show only from the second one on")
        return self


class OutputFacts(Facts):
    reference: str | None = None  # whose output it was held to
    mended_reference: bool = False


class Output(Suite[OutputSettings]):
    settings_type = OutputSettings
    needs = Needs(programs=("llama-perplexity",), model=True)
    metrics = (KL_DIVERGENCE, SAME_TOP_PCT, PERPLEXITY)
    independent_points = True
    holds_to_reference = True

    def plan(self, settings: OutputSettings, environment: Environment, models: Sequence[Model]) -> list[Case]:
        passage(settings.text, settings.context)  # names a file that cannot be read
        params: Settings = {
            "context": settings.context,
            "n_ubatch": settings.ubatch,
            **passage_params(settings.text),
        }
        points = [
            m.at(test, **params) for test in (BATCH, DECODE, BOTH) for m in (KL_DIVERGENCE, SAME_TOP_PCT)
        ]
        points += [PERPLEXITY.at(test, **params) for test in (BATCH, DECODE)]
        return [Case(model, points) for model in models]

    def under(self, case: Case, flags: Settings) -> Case:
        """Leaves out the context and the batch, which are the text's length, and keeps that above the ubatch."""
        flags = {name: value for name, value in flags.items() if name not in ("context", "n_batch")}
        context = max(int(case.points[0].params["context"]), int(flags.get("n_ubatch", 0)) + _PAST_ONE_UBATCH)
        if "n_ubatch" in flags:
            case = replace(
                case, points=[p.replace(params=p.params | {"context": context}) for p in case.points]
            )
        return super().under(case, flags)

    def measure(self, job: Job, settings: OutputSettings, bench: Bench) -> None:
        context, ubatch = (int(job.points[0].params[name]) for name in ("context", "n_ubatch"))
        text = passage(settings.text, 2 * context)  # llama-perplexity insists on twice what it reads
        (file := bench.scratch / "text.txt").write_text(text)
        llama, threads = LlamaRuns(bench), {"n_threads": settings.threads} if settings.threads else {}
        batch, decode = (
            _record_logits(bench, llama, name, file, {"context": context, "n_ubatch": size, **threads})
            for name, size in ((BATCH, ubatch), (DECODE, 1))
        )
        references = References(bench.fingerprint.model_hash, text, context, ubatch)
        found = {name: references.read(name) for name in job.references or [job.case]}
        reference = next(filter(None, found.values()), None)
        label = (
            f"build {short(bench.fingerprint.build or 'unknown')} in {job.environment.label} on {job.night}"
        )
        judgement = judge_output(batch, decode, reference, label, settings.max_kl_divergence)
        _keep(job, bench.fingerprint.build, references, found, judgement)
        is_first = reference is None and judgement.passed and job.purpose is not Purpose.BACKFILL
        whose = "itself, as the first" if is_first else reference and reference.label
        bench.note(OutputFacts(reference=whose, mended_reference=judgement.mends))
        for point in job.points:
            check = (
                Check(Divergence(0, 100)) if is_first and point.test != BOTH else judgement.checks[point.test]
            )
            bench.record(_measurement(point, check, judgement.own, range(len(bench.runs))))


def _record_logits(bench: Bench, llama: LlamaRuns, name: str, text: Path, params: Settings) -> Logits:
    path = bench.scratch / f"{name}.logits"
    finished = llama.perplexity(text, path, params, label=name)
    if not finished.ok:
        raise JobFailed(finished.run.status, finished.reason)
    try:
        logits = Logits(path)
    except IncompleteLogits as error:
        said = "; ".join(line.strip() for line in _COMPLAINT.findall(finished.text)[-2:])
        reason = f"llama-perplexity's {name} pass: {error}" + (f" ({said})" if said else "")
        bench.set_status(finished, Status.NO_RESULT, reason)
        raise JobFailed(Status.NO_RESULT, reason) from None
    if spoilt := logits.rows_not_finite:
        reason = f"the {name} pass gave NaN or infinite logits for {spoilt} tokens"
        bench.set_status(finished, Status.WRONG_OUTPUT, reason)
        raise JobFailed(Status.WRONG_OUTPUT, reason)
    return logits


def _keep(
    job: Job,
    build: str | None,
    references: References,
    found: dict[str, Reference | None],
    judgement: Judgement,
) -> None:
    """Leaves the reference that now holds under each of the job's names. A backfill of old commits moves none."""
    if not judgement.passed:
        if job.purpose is Purpose.NIGHTLY:  # it becomes the reference if somebody accepts the alert
            references.write(job.id, judgement.own, standing=False)
        return
    if job.purpose in (Purpose.NIGHTLY, Purpose.BACKFILL) and not references.read(job.reference_at(build)):
        references.write(job.reference_at(build), judgement.own, standing=False)
    if job.purpose is Purpose.BACKFILL:
        return
    may_move = job.purpose in (Purpose.NIGHTLY, Purpose.MANUAL)
    standing = next(filter(None, found.values()), judgement.own)
    standing = judgement.own if judgement.mends and may_move else standing
    for name, there in found.items():
        if there is None or (may_move and (judgement.mends or there.label != standing.label)):
            references.write(name, standing, standing=name == job.case)


def _measurement(point: Point, check: Check, own: Reference, runs: Sequence[int]) -> Measurement:
    if point.metric == PERPLEXITY.name:
        return point.measured([[(own.batch if point.test == BATCH else own.decode).perplexity]], runs=runs)
    if point.metric == KL_DIVERGENCE.name and check.fault:
        failed = point.failed(Status.WRONG_OUTPUT, check.fault, runs=runs)
        return failed.replace(samples=[[check.divergence.kl]] if check.divergence else ())
    if check.divergence is None:
        return point.unknown(check.fault or "there is no reference to compare with", runs=runs)
    value = check.divergence.kl if point.metric == KL_DIVERGENCE.name else check.divergence.same_top_pct
    return point.measured([[value]], runs=runs)


SUITE = Output()
