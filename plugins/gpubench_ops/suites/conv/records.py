"""Convolution shapes, the configurations that they come from, and versions of a dataset."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from gpubench_ops.records import Metric, Record

SHAPES = Metric(name="shapes", unit="shapes", better="higher", watched=False, repeats_exactly=True)
INT32_MAX = 2**31 - 1
CHANNELS_FIRST = {2: "NCHW", 3: "NCDHW"}
CHANNELS_LAST = {2: "NHWC", 3: "NDHWC"}

Sizes = tuple[int, ...]  # (H, W) or (D, H, W)
ConvDirection = Literal["fwd", "bwd_data", "bwd_weights"]


class ConvShape(NamedTuple):
    """A forward convolution, with channels in total. A tuple, since a dataset sorts tens of thousands.

    `output` is what torch reported, where it ran, so that the gate's arithmetic has something to check.
    """

    groups: int
    batch: int
    out_channels: int
    in_channels: int
    kernel: Sizes
    input: Sizes
    output: Sizes
    stride: Sizes
    dilation: Sizes
    padding: Sizes

    @property
    def ndim(self) -> int:
        return len(self.kernel)


def layout_name(layouts: Sequence[str], ndim: int) -> str:
    """Names the layouts of input, filter and output: `NHWC`, `NHWC/NCHW/NHWC`, or nothing if all are the default."""
    if len(set(layouts)) > 1:
        return "/".join(layouts)
    return next((name for name in layouts if name != CHANNELS_FIRST[ndim]), "")


def layouts_in(name: str, ndim: int) -> list[str]:
    """Returns the layouts of input, filter and output."""
    return name.split("/") if "/" in name else [name or CHANNELS_FIRST[ndim]] * 3


class ConvUse(NamedTuple):
    shape: ConvShape
    model: str
    precision: str
    direction: ConvDirection
    layout: str = ""  # see `layout_name`


class ConvConfig(Record):
    """One model on one input. A user's own model is looked for in `folder` too."""

    name: str
    model: str
    batch: int
    channels: int
    size: Sizes
    precision: Literal["fp32", "fp16", "bf16"] = "fp32"
    folder: Path | None = None


class ConvSource(Record):
    """What one configuration or log gave. `left_out` says why each unusable convolution is missing."""

    name: str
    shapes: int = 0
    error: str | None = None
    left_out: tuple[str, ...] = ()
    commands: int = 0  # usable MIOpenDriver commands, repeats included
    other_operators: int = 0  # MIOpenDriver commands that are no convolution


class ConvCollection(Record):
    """A candidate for publishing."""

    method: Literal["trace", "miopen", "log"]
    configs: tuple[ConvConfig, ...] = ()
    sources: tuple[ConvSource, ...] = ()
    uses: tuple[ConvUse, ...] = ()
    torch: str | None = None
    torchvision: str | None = None

    @property
    def shapes(self) -> frozenset[ConvShape]:
        return frozenset(use.shape for use in self.uses)

    @property
    def left_out(self) -> int:
        return sum(len(source.left_out) for source in self.sources)


class ConvVersion(Record):
    """The gate's decision on a collection. Changes are counted from what the folder held before."""

    folder: Path
    sha256: str  # of the 2D file followed by the 3D file
    rows_2d: int
    rows_3d: int
    added: tuple[ConvShape, ...] = ()
    removed: tuple[ConvShape, ...] = ()
    refusals: tuple[str, ...] = ()

    @property
    def published(self) -> bool:
        return not self.refusals
