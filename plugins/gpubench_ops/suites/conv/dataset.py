"""The two CSV files that Composable Kernel's tests load."""

import re
from collections.abc import Iterable
from pathlib import Path

from gpubench_ops.suites.conv.records import INT32_MAX, ConvShape, ConvUse

DATASET_FILES = {2: "conv_test_set_2d_dataset.csv", 3: "conv_test_set_3d_dataset.csv"}
AXES = {2: "HW", 3: "DHW"}
_PER_AXIS = ("Kernel", "Input", "Output", "Stride", "Dilation", "LeftPad", "RightPad")
_CELL = re.compile(r"\s*[0-9]{1,10}\s*")


def number_columns(ndim: int) -> list[str]:
    per_axis = [name + axis for name in _PER_AXIS for axis in AXES[ndim]]
    return ["NDim", "Groups", "BatchSize", "OutChannels", "InChannels", *per_axis]


def cells(shape: ConvShape) -> tuple[int, ...]:
    """Returns a row's numbers, with channels per group as the loader takes them."""
    channels = (shape.out_channels // shape.groups, shape.in_channels // shape.groups)
    sizes = shape.kernel + shape.input + shape.output + shape.stride + shape.dilation
    return (shape.ndim, shape.groups, shape.batch, *channels, *sizes, *shape.padding, *shape.padding)


def row_text(shape: ConvShape) -> str:
    return ",".join(map(str, cells(shape)))


def _rows(uses: Iterable[ConvUse], ndim: int) -> dict[ConvShape, str]:
    """Each distinct shape, in order, with the first by name of the models that use it."""
    rows: dict[ConvShape, str] = {}
    for use in sorted(use for use in uses if use.shape.ndim == ndim):
        rows.setdefault(use.shape, use.model)
    return rows


def render_dataset(uses: Iterable[ConvUse], ndim: int) -> bytes:
    """Returns a dataset file. It holds no date or version, so the same shapes give the same bytes."""
    lines = [
        f"# {ndim}D Convolution Test Cases",
        "# Combined from multiple models",
        f"# {','.join(number_columns(ndim))},TestName",
    ]
    for shape, model in _rows(uses, ndim).items():
        # The loader knows no quoting, and a test's name must be an identifier.
        label = re.sub(r"[^A-Za-z0-9]+", "_", model).strip("_") or "model"
        lines.append(f"{row_text(shape)},{label}_{ndim}D_fwd")
    return "".join(f"{line}\n" for line in lines).encode()


def read_dataset(folder: Path) -> frozenset[ConvShape]:
    """The shapes that a folder offers today, whoever wrote it. Rows that the loader skips do not count."""
    shapes = set()
    for ndim, name in DATASET_FILES.items():
        if not (folder / name).is_file():
            continue
        width = len(number_columns(ndim))
        for line in (folder / name).read_text(encoding="ascii", errors="replace").splitlines():
            row = [int(cell) if _CELL.fullmatch(cell) else -1 for cell in line.split(",")[:width]]
            if len(row) == width and row[0] == ndim and row[1] and 0 <= min(row) <= max(row) <= INT32_MAX:
                _, groups, batch, out_channels, in_channels, *sizes = row
                per_axis = [tuple(sizes[start : start + ndim]) for start in range(0, 6 * ndim, ndim)]
                shapes.add(ConvShape(groups, batch, out_channels * groups, in_channels * groups, *per_axis))
    return frozenset(shapes)
