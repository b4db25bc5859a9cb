"""Chooses the convolutions to replay: of every kind, small enough, and the same from night to night."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from gpubench_ops.errors import InputError
from gpubench_ops.home import home, write_atomically
from gpubench_ops.records import Record, content_id
from gpubench_ops.suites.conv.logs import read_logs
from gpubench_ops.suites.conv.names import name_of
from gpubench_ops.suites.conv.records import CHANNELS_FIRST, CHANNELS_LAST, ConvUse, layouts_in

_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2}  # PyTorch has no convolution in the other precisions
_REFERENCE_BYTES = 3 * 8  # for each element of one sample: float64, with two temporary copies


class ReplaySettings(Record):
    shapes: int = Field(50, ge=1, le=5000)
    from_log: tuple[Path, ...] = ()  # instead of the dataset
    max_mib: int = Field(4096, ge=1)


class Offer(NamedTuple):
    """The convolutions that can be replayed, by name, and what became of the others."""

    uses: dict[str, ConvUse]
    cut: frozenset[str]  # those whose batch was lowered
    left_out: dict[str, int]  # by reason


def offer_of(lists: Sequence[Path], max_mib: int) -> Offer:
    """Reads files of MIOpenDriver commands. Raises InputError if nothing in them can be replayed."""
    changed = tuple((path.stat().st_mtime_ns, path.stat().st_ino) for path in lists if path.exists())
    return _read(tuple(lists), changed, max_mib)


@lru_cache(maxsize=1)  # each environment asks, and a log can take minutes to read
def _read(lists: tuple[Path, ...], changed: object, max_mib: int) -> Offer:
    collection = read_logs(lists)
    uses, whole, left_out = {}, set(), Counter({"unusable in the log": collection.left_out})
    for use in {use._replace(model="", direction="fwd") for use in collection.uses}:
        ndim = use.shape.ndim
        if use.precision not in _BYTES:
            left_out[f"in {use.precision}"] += 1
        elif not set(layouts_in(use.layout, ndim)) <= {CHANNELS_FIRST[ndim], CHANNELS_LAST[ndim]}:
            left_out[f"in the layout {use.layout}"] += 1
        elif bounded := _bounded(use, max_mib):
            uses[name := name_of(bounded)] = bounded
            whole |= {name} if bounded == use else set()
        else:
            left_out["over max_mib with a batch of 1"] += 1
    reasons = dict(sorted((+left_out).items()))
    if not uses:
        cause = f"no convolution can be replayed: {in_words(reasons)}"
        raise InputError.at(", ".join(map(str, lists)), None, cause)
    return Offer(uses, frozenset(uses.keys() - whole), reasons)


def in_words(left_out: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in left_out.items())


def _bounded(use: ConvUse, max_mib: int) -> ConvUse | None:
    """Halves the batch until the tensors, as much again for workspace, and the reference fit."""
    shape = use.shape
    padded = prod(size + 2 * pad for size, pad in zip(shape.input, shape.padding, strict=True))
    sample = shape.in_channels * padded + shape.out_channels * prod(shape.output)
    weights = shape.out_channels * shape.in_channels // shape.groups * prod(shape.kernel)
    batch, room = shape.batch, max_mib * 2**20 - _REFERENCE_BYTES * (sample + weights)
    while batch and 2 * _BYTES[use.precision] * (batch * sample + weights) > room:
        batch //= 2
    return use._replace(shape=shape._replace(batch=batch)) if batch else None


def _kind(use: ConvUse) -> tuple[object, ...]:
    """What most often decides which kernel a library takes."""
    shape = use.shape
    grouping = (
        "plain" if shape.groups == 1 else "depthwise" if shape.groups == shape.in_channels else "groups"
    )
    return use.precision, use.layout, shape.kernel, max(shape.stride) > 1, max(shape.dilation) > 1, grouping


def choose(offer: Offer, count: int) -> list[str]:
    """Keeps those that nights have replayed, so that a changed dataset costs no series its history.

    The free places go to each kind in turn, and within a kind by a hash, so that all hosts choose alike.
    """
    kept = dict.fromkeys(name for name in _replayed() if name in offer.uses)
    taken = Counter(_kind(offer.uses[name]) for name in kept)
    turns = {}
    for name in sorted(offer.uses.keys() - kept, key=content_id):
        kind = _kind(offer.uses[name])
        taken[kind] += 1
        turns[name] = taken[kind]
    return [*kept, *sorted(turns, key=turns.__getitem__)][:count]


def remember(names: Sequence[str]) -> None:
    """None is ever forgotten, so a convolution that comes back to the dataset gets its place back."""
    write_atomically(_path(), "".join(f"{name}\n" for name in dict.fromkeys([*_replayed(), *names])))


def _replayed() -> list[str]:
    return _path().read_text(errors="replace").splitlines() if _path().exists() else []


def _path() -> Path:
    return home() / "datasets" / "replayed.txt"
