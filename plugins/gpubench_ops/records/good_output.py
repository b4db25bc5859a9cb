"""What the warehouse knows of a case's output, so that no night takes a reference on trust."""

from collections.abc import Iterable

from gpubench_ops.records.base import Record

_UNLIKE = "unlike_acceptance_"


class GoodOutput(Record):
    """The output that last passed, or that somebody has accepted."""

    label: str  # whose it is
    origin: str  # the job that recorded the case's first reference. Each later one keeps that name
    acceptances: int  # how often a person has replaced that reference
    case: str  # another than tonight's, if an alias joins the two
    model_hash: str | None
    text: str | None  # its hash, which release 0.2.0 did not store
    frame: str
    # Batched and decoded, of each recent build that gave it, the latest first.
    perplexities: tuple[tuple[str, tuple[float, float]], ...]
    acceptance: int | None = None  # the one by which it is about to replace the reference
    disputed: bool = False  # the output has been wrong since


def unlike_mark(acceptance: int) -> str:
    """Marks an output that differs from the accepted one too. That acceptance does not cover it."""
    return f"{_UNLIKE}{acceptance}"


def acceptance_outgrown(marks: Iterable[str]) -> int:
    """Returns the id of the latest acceptance that these marks end, or 0."""
    return max((int(mark.removeprefix(_UNLIKE)) for mark in marks if mark.startswith(_UNLIKE)), default=0)
