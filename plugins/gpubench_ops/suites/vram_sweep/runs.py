"""The processes of a batch sweep: the built-in Mamba-2 training step, or a user's command."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from gpubench_ops.records import Status, content_id
from gpubench_ops.records.facts import Facts
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.forked import forked
from gpubench_ops.runner.host_room import room_mib, why_too_large
from gpubench_ops.runner.measured_process import MeasuredProcess
from gpubench_ops.runner.user_commands import UserCommand, UserProject, argv_of, mentions, run_command, set_up

MAMBA2 = Path(__file__).parent / "workloads" / "mamba2.py"
BATCH_SIZES = (32, 64, 96, 128, 144, 160, 180, 200, 220)

# The model's width for cards of at least so many MiB. It follows from the card alone: a size found by
# trial would change with the libraries, and hide the very drift that the sweep is there to show.
_HIDDEN_BY_CARD = ((19_000, 512), (9_000, 256), (0, 128))

BatchSize = Annotated[int, Field(ge=1, le=10**9)]
Mib = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class SweepWorkload(UserProject):
    """What to sweep. With no `command`, it is the built-in Mamba-2 training step."""

    command: UserCommand | None = None
    observe_s: float | None = Field(None, gt=0)
    data: Path | None = None
    batch_sizes: tuple[BatchSize, ...] = Field(BATCH_SIZES, max_length=200)
    declared_mib: dict[BatchSize, Mib] = {}
    min_batch: BatchSize | None = None  # what the largest safe batch must reach, in every budget

    @model_validator(mode="after")
    def _check(self) -> Self:
        if len(set(self.batch_sizes)) < 3:
            raise ValueError("a formula needs at least 3 different batch_sizes")
        if self.command is None:
            if self.observe_s or self.source:
                raise ValueError(f"{'source' if self.source else 'observe_s'} needs a command")
        elif not mentions(self.command, "batch_size"):
            raise ValueError("the command has no {batch_size} placeholder")
        elif self.data:
            raise ValueError("data is for the built-in workload; a command reads its own")
        return self


class Mamba2Facts(Facts):
    size: str | None = None  # of the built-in model, in words


def mamba2_size(card_mib: float | None) -> dict[str, int]:
    if card_mib is None:
        return {"hidden": 32, "layers": 2, "sequence": 16}
    hidden = next(hidden for least, hidden in _HIDDEN_BY_CARD if card_mib >= least)
    return {"hidden": hidden, "layers": 3, "sequence": 320}


@contextmanager
def batch_runner(workload: SweepWorkload, bench: Bench) -> Iterator[Callable[[int], MeasuredProcess]]:
    """Gives a function that runs one batch size in a fresh process, unless the host could not hold it."""
    done: dict[int, MeasuredProcess] = {}
    with _launcher(workload, bench) as launch:

        def run(batch: int) -> MeasuredProcess:
            if reason := _why_not(batch, done, room_mib(bench)):
                return MeasuredProcess(
                    bench.not_run(f"batch {batch}", Status.OUT_OF_MEMORY, reason).index,
                    Status.OUT_OF_MEMORY,
                    reason,
                )
            done[batch] = launch(batch)
            return done[batch]

        yield run


def _why_not(batch: int, done: Mapping[int, MeasuredProcess], room: float | None) -> str | None:
    if room is None:
        return None
    if any(size <= batch and one.status is Status.OUT_OF_MEMORY for size, one in done.items()):
        return "not run: a smaller batch ran out of memory"
    peaks = sorted((size, one.mib) for size, one in done.items() if one.mib)
    if len(peaks) < 2 or batch <= peaks[-1][0]:
        return None
    (first, low), (last, high) = peaks[0], peaks[-1]
    return why_too_large(high + (high - low) / (last - first) * (batch - last), room)


@contextmanager
def _launcher(workload: SweepWorkload, bench: Bench) -> Iterator[Callable[[int], MeasuredProcess]]:
    set_up(bench, workload)
    if command := workload.command:
        bench.add_to_fingerprint(model_hash=content_id(command, workload.observe_s))
        yield lambda batch: run_command(
            bench,
            argv_of(command, {"batch_size": batch}),
            f"batch {batch}",
            workload.folder_in(bench),
            workload.observe_s,
        )
        return
    data = bench.inside(workload.data) if workload.data else None
    with forked(bench, MAMBA2) as mamba2:
        size = mamba2_size(mamba2.idle.report["card_mib"])
        bench.note(Mamba2Facts(size=", ".join(f"{name} {value}" for name, value in size.items())))

        def train(batch: int) -> MeasuredProcess:
            outcome = mamba2.call("train", f"batch {batch}", batch_size=batch, data=data, **size)
            if outcome.ok:  # New rows of data change nothing; new columns do.
                bench.add_to_fingerprint(model_hash=content_id(size, outcome.report["features"]))
            return outcome

        yield train
