"""Holds a build's logits, batched and one token at a time, to each other and to a reference."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from gpubench_ops.errors import JobFailed
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.settings import Settings
from gpubench_ops.records import Environment, Job, Measurement, Metric, Model, Point, Status
from gpubench_ops.records.commits import short
from gpubench_ops.records.facts import Facts
from gpubench_ops.records.good_output import unlike_mark
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.llama_runs import LlamaRuns
from gpubench_ops.runner.passage import passage, passage_params
from gpubench_ops.runner.suite import Case, Needs, Suite, SuiteSettings
from gpubench_ops.suites.output.framing import frame_for
from gpubench_ops.suites.output.judging import (
    AS_ITSELF,
    BATCH,
    BOTH,
    DECODE,
    HARMLESS_KL,
    Judgement,
    OutputCheck,
    against_guessing,
    against_lost,
    judge_output,
    while_disputed,
)
from gpubench_ops.suites.output.logits import IncompleteLogits, Logits
from gpubench_ops.suites.output.references import Reference
from gpubench_ops.suites.output.standard import Standard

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
_RANDOM_WEIGHTS = "synthetic-"  # how the models that gpubench makes up are named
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
    origin: str = ""  # this and the next three are as in GoodOutput
    acceptances: int = 0
    text: str | None = None
    frame: str = ""


class Output(Suite[OutputSettings]):
    settings_type = OutputSettings
    needs = Needs(programs=("llama-perplexity",), model=True)
    metrics = (KL_DIVERGENCE, SAME_TOP_PCT, PERPLEXITY)
    shares = (SAME_TOP_PCT,)
    headlines = {"perplexity": PERPLEXITY.at(BATCH)}
    independent_points = True
    holds_to_reference = True
    runs_once = True
    checks = "builds"
    shows = "output"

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

    def reproduction_hint(self, test: str) -> str:
        return (
            "Compare with a recording by adding --kl-divergence to a command that names it. text.txt is any"
            " English text of twice the context."
        )

    def measure(self, job: Job, settings: OutputSettings, bench: Bench) -> None:
        context, ubatch = (int(job.points[0].params[name]) for name in ("context", "n_ubatch"))
        text = passage(settings.text, 2 * context)  # llama-perplexity insists on twice what it reads
        metadata = read_metadata(str(job.model.path)).metadata
        todays = frame_for(metadata.get("tokenizer.chat_template"), context)
        is_trained = not str(metadata.get("general.name")).startswith(_RANDOM_WEIGHTS)
        standard = Standard(job, bench.fingerprint, text, context, ubatch)
        llama, threads = LlamaRuns(bench), {"n_threads": settings.threads} if settings.threads else {}
        label = label_of(bench.fingerprint.build, job.environment.label, job.night)

        def judge(frame: str, reference: Reference | None, again: str = "") -> Judgement:
            (file := bench.scratch / "text.txt").write_text(frame + text)
            batch, decode = (
                _record_logits(
                    bench, llama, name + again, file, {"context": context, "n_ubatch": size, **threads}
                )
                for name, size in ((BATCH, ubatch), (DECODE, 1))
            )
            judged = judge_output(batch, decode, reference, label, settings.max_kl_divergence)
            if frame != todays or standard.is_accepted:
                return judged
            return judged.unless_failed(against_guessing(batch, decode, is_trained=is_trained))

        frame = todays if standard.frame is None else standard.frame
        judgement = judge(frame, standard.reference)
        if standard.lost:
            judgement = judgement.unless_failed(
                against_lost(judgement.own, bench.fingerprint.build, standard.lost)
            )
        elif standard.is_disputed:
            judgement = judgement.unless_failed(while_disputed())
        elif standard.may_begin and judgement.passed:
            judgement = judgement.unless_failed({BATCH: AS_ITSELF, DECODE: AS_ITSELF})
        if frame != todays and judgement.passed and standard.may_move:
            # The reference was framed otherwise. Only a build that agrees with it may record it anew.
            agreed = {test: judgement.checks[test] for test in (BATCH, DECODE)}
            frame, judgement = todays, judge(todays, None, "-framed").unless_failed(agreed)
        standard.keep(judgement, frame)
        bench.note(_facts(standard, judgement, frame))
        pending = standard.good and standard.good.acceptance
        for point in job.points:
            found = _measurement(point, judgement.checks[point.test], judgement.own, range(len(bench.runs)))
            is_unlike = found.is_failure and point.test != BOTH
            bench.record(found.replace(marks=[unlike_mark(pending)]) if pending and is_unlike else found)


def label_of(build: str | None, environment: str, night: date) -> str:
    return f"build {short(build or 'unknown')} in {environment} on {night}"


def _facts(standard: Standard, judgement: Judgement, frame: str) -> OutputFacts:
    whose = "itself, as the first" if standard.may_begin and judgement.passed else None
    if standard.reference:
        whose = standard.reference.label
    elif standard.lost:
        whose = f"the perplexity of {standard.lost.label}, whose reference was lost"
    return OutputFacts(
        reference=whose,
        origin=standard.origin,
        acceptances=standard.acceptances,
        text=standard.text,
        frame=frame,
    )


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


def _measurement(point: Point, check: OutputCheck, own: Reference, runs: Sequence[int]) -> Measurement:
    if point.metric == PERPLEXITY.name:
        return point.measured([[(own.batch if point.test == BATCH else own.decode).perplexity]], runs=runs)
    if point.metric == KL_DIVERGENCE.name and check.fault:
        failed = point.failed(check.status, check.fault, runs=runs)
        return failed.replace(samples=[[check.divergence.kl]] if check.divergence else ())
    if check.divergence is None:
        return point.unknown(check.fault or "there is no reference to compare with", runs=runs)
    value = check.divergence.kl if point.metric == KL_DIVERGENCE.name else check.divergence.same_top_pct
    return point.measured([[value]], runs=runs)


SUITE = Output()
