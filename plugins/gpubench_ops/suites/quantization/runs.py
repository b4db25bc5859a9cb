"""The processes of the INT8 check: a torch model, or a user's two commands."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, FiniteFloat, ValidationError, model_validator

from gpubench_ops.records import NO_GPU, Record, Status, content_id, new_id
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.forked import forked
from gpubench_ops.runner.measured_process import MeasuredProcess
from gpubench_ops.runner.user_commands import UserCommand, UserProject, argv_of, mentions, run_command, set_up

_INFERENCE = Path(__file__).parent / "workloads" / "inference.py"
_TFT_BATCH = 32
_TFT_BATCH_ON_CPU = 2
_REPORT_LIMIT_MIB = 64

Positive = Annotated[FiniteFloat, Field(gt=0)]


class QuantizedWorkload(UserProject):
    """What to quantize. With neither `model` nor commands, it is the built-in Temporal Fusion Transformer."""

    model: str | None = Field(None, pattern=r"^[\w.]+:\w+$")
    f32_command: UserCommand | None = None
    int8_command: UserCommand | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if bool(self.f32_command) != bool(self.int8_command):
            raise ValueError("give both f32_command and int8_command, or neither")
        if self.model and self.f32_command:
            raise ValueError("give either a model or the two commands")
        if self.source and not (self.model or self.f32_command):
            raise ValueError("source needs a model, or the two commands")
        return self

    @property
    def is_torch(self) -> bool:
        return not self.int8_command

    @property
    def is_built_in(self) -> bool:
        return self.is_torch and not self.model

    @property
    def counts_inferences(self) -> bool:
        return not self.int8_command or mentions(self.int8_command, "inferences")


class _CommandReport(Record):
    """What a command may write to its `{report}` file."""

    weights_mib: Positive | None = None
    allocated_mib: Positive | None = None
    latencies_ms: list[Positive] | None = Field(None, min_length=1)
    output: list[float] | None = None


@dataclasses.dataclass(frozen=True)
class Inference:
    # Takes a precision, and how many inferences follow the warm-up.
    run: Callable[[str, int], MeasuredProcess]
    context_mib: float | None = None


@contextmanager
def inference_runner(workload: QuantizedWorkload, bench: Bench) -> Iterator[Inference]:
    """Sets a workload up, and gives the means to run it in a fresh process."""
    set_up(bench, workload)
    bench.add_to_fingerprint(
        model_hash=content_id(workload.model, workload.f32_command, workload.int8_command)
    )
    if not workload.is_torch:
        yield Inference(lambda precision, inferences: _run_command(workload, bench, precision, inferences))
        return
    model = {
        "factory": workload.model,
        "folder": bench.inside(folder) if (folder := workload.folder_in(bench)) else None,
        "batch_size": _TFT_BATCH_ON_CPU if bench.job.environment.backend == NO_GPU else _TFT_BATCH,
    }
    with forked(bench, _INFERENCE) as torch:

        def infer(precision: str, inferences: int) -> MeasuredProcess:
            label = f"{precision}, {inferences} inferences"
            return torch.call("infer", label, None, precision=precision, inferences=inferences, **model)

        yield Inference(infer, torch.idle.mib)


def _run_command(
    workload: QuantizedWorkload, bench: Bench, precision: str, inferences: int
) -> MeasuredProcess:
    command = workload.int8_command if precision == "int8" else workload.f32_command
    assert command
    path = bench.scratch / f"{new_id()}.json"
    # A command has no warm-up of its own, so its first inference serves as one.
    argv = argv_of(command, {"inferences": inferences + 1, "report": bench.inside(path)})
    outcome = run_command(bench, argv, f"{precision}, {inferences} inferences", workload.folder_in(bench))
    if not (outcome.ok and mentions(command, "report")):
        return outcome
    try:
        if path.stat().st_size > _REPORT_LIMIT_MIB * 2**20:
            raise OSError(0, f"larger than {_REPORT_LIMIT_MIB} MiB")
        report = _CommandReport.model_validate_json(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
    except OSError as error:
        cause = str(error.strerror)
    except ValidationError as error:
        first = error.errors()[0]
        cause = ": ".join([*map(str, first["loc"]), first["msg"]])
    else:
        return dataclasses.replace(outcome, report=report.model_dump(exclude_none=True))
    return MeasuredProcess(
        outcome.index, Status.NO_RESULT, f"the {precision} command's {{report}} file: {cause}"
    )
