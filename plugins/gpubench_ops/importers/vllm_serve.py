"""The JSON that `vllm bench serve --save-result` writes: one object, or with `--append-result` one after another."""

import datetime as dt
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from gpubench_ops.errors import InputError
from gpubench_ops.importers.log_run import LogRun, to_result
from gpubench_ops.importers.reading import OTHER_SUITE, ImportOptions, Reading
from gpubench_ops.llama.gguf.model_files import model_name
from gpubench_ops.records import TOKENS_PER_S, Point, Scalar, Status
from gpubench_ops.warehouse.guesses import SERVER_BACKEND

_TEST = "serve"
_NO_SPACE = re.compile(r"\S")
_FENCE = re.compile(r"^```\w*", re.MULTILINE)  # copied from Markdown
_LATENCY = re.compile(r"(median|p99)_(ttft|tpot|itl|e2el)_ms")
_Count = Annotated[int, Field(ge=0, lt=10**15)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class _Saved(BaseModel):
    model_id: str
    date: str | None = None
    label: str | None = None
    num_prompts: _Count
    request_rate: float = math.inf
    burstiness: float = 1
    max_concurrency: _Count | None = None
    completed: _Count
    failed: _Count | None = None  # older versions do not say
    total_input_tokens: _Count = 0
    total_output_tokens: _Count = 0
    output_throughput: _Amount
    latencies: dict[str, _Amount | None]

    @property
    def params(self) -> dict[str, Scalar]:
        """The load. The file does not name its data set, so its requests' lengths stand for that."""
        requests = self.completed or math.inf
        prompt, output = self.total_input_tokens / requests, self.total_output_tokens / requests
        stated: dict[str, Scalar | None] = {
            "label": self.label,
            "num_prompts": self.num_prompts,
            "concurrency": self.max_concurrency,
            "request_rate": self.request_rate if math.isfinite(self.request_rate) else None,
            "burstiness": self.burstiness
            if math.isfinite(self.burstiness) and self.burstiness != 1
            else None,
            "prompt_tokens": int(float(f"{prompt:.2g}")),
            # Coarser, since where the answers end differs from run to run.
            "output_tokens": 2 ** round(math.log2(output)) if output >= 1 else None,
        }
        return {name: value for name, value in stated.items() if value}


def is_vllm_result(text: str) -> bool:
    return _FENCE.sub("", text).lstrip().startswith("{") and all(
        f'"{name}"' in text for name in ("model_id", "num_prompts", "output_throughput")
    )


def read_vllm_result(path: Path, text: str, options: ImportOptions) -> Reading:
    runs = [_run(path, line, fields) for line, fields in _objects(path, _FENCE.sub("", text))]
    if options.model and len(models := {run.model_type for run in runs}) > 1:
        raise InputError.at(path, None, f"it holds {len(models)} models, so --model cannot name them")
    return Reading.of_log("vllm bench serve", [to_result(run, path, options) for run in runs])


def _objects(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    end = 0
    while found := _NO_SPACE.search(text, end):
        start = found.start()
        line = text.count("\n", 0, start) + 1
        try:
            fields, end = json.JSONDecoder().raw_decode(text, start)
            yield line, dict(fields)
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError.at(path, line, f"not a whole result of `vllm bench serve`: {error}") from None


def _run(path: Path, line: int, fields: dict[str, Any]) -> LogRun:
    try:
        latencies = {name: value for name, value in fields.items() if _LATENCY.fullmatch(name)}
        saved = _Saved.model_validate(fields | {"latencies": latencies})
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError.at(path, line, f"{first['loc'][-1]}: {first['msg']}") from None
    params = saved.params
    values = {TOKENS_PER_S.at(_TEST).replace(params=params): saved.output_throughput}
    for name, value in sorted(saved.latencies.items()):
        statistic, kind, _ = name.split("_")
        metric = f"{kind}_ms" if statistic == "median" else f"{kind}_p99_ms"
        watched = metric in ("ttft_ms", "tpot_ms")  # as in the server suite: the others are too noisy
        if value:
            values[
                Point(test=_TEST, metric=metric, unit="ms", better="lower", params=params, watched=watched)
            ] = value
    failed = saved.num_prompts - saved.completed if saved.failed is None else saved.failed
    status, detail = Status.OK, None
    if failed > 0 or not saved.completed:  # its numbers are those of the requests that survived
        status, detail = Status.CRASHED, f"only {saved.completed} of {saved.num_prompts} requests completed"
    return LogRun(
        OTHER_SUITE,
        # With --save-detailed it holds every answer, which no history needs.
        json.dumps({name: value for name, value in fields.items() if not isinstance(value, list)}, indent=1),
        status,
        detail,
        measurements=[
            point.failed(status, detail, runs=[0]) if detail else point.measured([[value]], runs=[0])
            for point, value in values.items()
        ],
        evidence=[saved.model_id, saved.date, params, list(values.values())],
        times=[_moment(path, line, saved.date)] if saved.date else [],
        model_type=model_name(saved.model_id) if _is_a_path(saved.model_id) else saved.model_id,
        backend=SERVER_BACKEND,
    )


def _is_a_path(model_id: str) -> bool:
    return bool(re.match(r"[/~.]|\w:\\|.*\.gguf$", model_id))


def _moment(path: Path, line: int, date: str) -> dt.datetime:
    try:
        return dt.datetime.strptime(date, "%Y%m%d-%H%M%S").replace(tzinfo=dt.UTC)
    except ValueError:
        raise InputError.at(path, line, f"date {date[:40]!r} is not like 20260814-113013") from None
