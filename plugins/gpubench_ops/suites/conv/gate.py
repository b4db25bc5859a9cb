"""Decides whether a convolution dataset may replace the one before it."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import pandas as pd

from gpubench_ops.quality.expectations import validate
from gpubench_ops.suites.conv.dataset import AXES, DATASET_FILES, cells, number_columns, row_text
from gpubench_ops.suites.conv.records import ConvCollection, ConvShape, ConvSource

_EXAMPLES = 3


def refusals(collection: ConvCollection, before: Collection[ConvShape], *, allow_shrink: bool) -> list[str]:
    """Returns the reasons not to publish a collection, if any."""
    shapes = sorted(collection.shapes)
    reasons = [*_coverage(collection), *(_rows(shapes) if shapes else ())]
    return reasons if allow_shrink else [*reasons, *shrinkage(shapes, before)]


def _check(suite: str, frame: pd.DataFrame, labels: Sequence[str]) -> list[str]:
    """Runs an expectation suite. Returns one reason for each failed expectation, with its first few rows."""
    failures = validate(suite, frame)
    culprits = defaultdict(list)
    for index, descriptions in sorted(failures.rows.items()):
        for description in descriptions:
            culprits[description].append(labels[index])
    reasons = list(failures.table)
    for description, rows in sorted(culprits.items()):
        more = f"; and {len(rows) - _EXAMPLES} more" if len(rows) > _EXAMPLES else ""
        reasons.append(f"{description}: {'; '.join(rows[:_EXAMPLES])}{more}")
    return reasons


def _coverage(collection: ConvCollection) -> list[str]:
    planned = {config.name: ConvSource(name=config.name, error="never run") for config in collection.configs}
    sources = (planned | {source.name: source for source in collection.sources}).values()
    rows = [(source.name, source.shapes, len(source.left_out)) for source in sources]
    labels = [f"{source.name} ({source.error})" if source.error else source.name for source in sources]
    return _check("conv_coverage", pd.DataFrame(rows, columns=["name", "shapes", "left_out"]), labels)


def _rows(shapes: Sequence[ConvShape]) -> list[str]:
    records = (dict(zip(number_columns(shape.ndim), cells(shape), strict=True)) for shape in shapes)
    frame = pd.DataFrame(records, columns=number_columns(3))
    pads = [column for column in frame if "Pad" in str(column)]
    frame = frame.fillna(dict.fromkeys(pads, 0)).fillna(1)
    derived = {
        "SmallestSize": frame.drop(columns=pads).min(axis=1),
        "SmallestPad": frame[pads].min(axis=1),
        "LargestValue": frame.max(axis=1),
        "InChannelsTimesGroups": frame["InChannels"] * frame["Groups"],
        "OutChannelsTimesGroups": frame["OutChannels"] * frame["Groups"],
        "TotalInChannels": pd.Series([shape.in_channels for shape in shapes]),
        "TotalOutChannels": pd.Series([shape.out_channels for shape in shapes]),
        # The loader does not read the output size, so rows that differ only there are the same test.
        "Problem": pd.Series([row_text(shape._replace(output=())) for shape in shapes]),
    }
    for axis in AXES[3]:
        padded = frame[f"Input{axis}"] + frame[f"LeftPad{axis}"] + frame[f"RightPad{axis}"]
        reach = frame[f"Dilation{axis}"] * (frame[f"Kernel{axis}"] - 1) + 1
        derived[f"ComputedOutput{axis}"] = (padded - reach) // frame[f"Stride{axis}"] + 1
    return _check("conv_rows", frame.assign(**derived), [row_text(shape) for shape in shapes])


def shrinkage(shapes: Collection[ConvShape], before: Collection[ConvShape]) -> list[str]:
    """Returns the refusals that `allow_shrink` would lift."""
    rows, labels = [], []
    for ndim, name in DATASET_FILES.items():
        now, then = (sum(shape.ndim == ndim for shape in version) for version in (shapes, before))
        rows.append((name, now, then, 100 * (then - now) / max(then, 1)))
        labels.append(f"{name} from {then} to {now} rows")
    return _check(
        "conv_size", pd.DataFrame(rows, columns=["file", "rows", "rows_before", "shrink_pct"]), labels
    )
