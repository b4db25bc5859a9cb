"""A Mamba-2 forecaster's training step: forward, backward and AdamW."""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any

import torch
import torch._dynamo  # The optimizer would import it in every forked process, at seconds each.
from torch import nn
from transformers import Mamba2Config, Mamba2Model

from ....runner.workloads.torch_memory import BadInputError, describe, peaks, start

with contextlib.suppress(ImportError):
    import pyarrow.parquet  # noqa: F401  (Loaded before the fork, for `read_series`.)

__all__ = ["describe", "train"]

GENERATED_FEATURES = 16
MAX_ROWS = 200_000
# The first step creates the optimizer's state; the allocator settles in the two after it.
STEPS = 3


class Forecaster(nn.Module):
    def __init__(self, features: int, hidden: int, layers: int) -> None:
        super().__init__()
        head_dim = min(64, hidden)
        config = Mamba2Config(
            hidden_size=hidden,
            num_hidden_layers=layers,
            num_heads=2 * hidden // head_dim,
            head_dim=head_dim,
            state_size=16,
            chunk_size=16,
            n_groups=1,
            vocab_size=4,
            use_cache=False,
        )
        self.embed = nn.Linear(features, hidden)
        self.backbone = Mamba2Model(config)
        self.head = nn.Linear(hidden, features)

    def forward(self, series: torch.Tensor) -> Any:
        return self.head(self.backbone(inputs_embeds=self.embed(series), use_cache=False).last_hidden_state)


def read_series(path: str, least_rows: int) -> torch.Tensor:
    """The numeric columns of a Parquet file, standardised, with gaps at the column's mean."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ModuleNotFoundError:
        raise BadInputError(f"{path}: reading Parquet needs pyarrow in this environment's Python") from None

    kinds = pyarrow.types
    try:
        file = pyarrow.parquet.ParquetFile(path)
        names = [
            field.name
            for field in file.schema_arrow
            if (kinds.is_integer(field.type) or kinds.is_floating(field.type) or kinds.is_decimal(field.type))
            and not field.name.startswith("__index_level_")
        ]
        if not names:
            raise BadInputError(f"{path}: no numeric column among {', '.join(file.schema_arrow.names)}")
        rows = next(file.iter_batches(MAX_ROWS, columns=names, use_threads=False), None)
    except (OSError, pyarrow.ArrowException) as error:
        raise BadInputError(f"{path}: cannot be read as Parquet: {error}") from error
    if rows is None or len(rows) < least_rows:
        raise BadInputError(f"{path}: {file.metadata.num_rows} rows, and one sequence needs {least_rows}")
    columns = [column.cast("float64", safe=False).to_numpy(zero_copy_only=False) for column in rows.columns]
    series = torch.stack([torch.tensor(column) for column in columns], dim=1)
    series[~series.isfinite()] = math.nan
    series = (series - series.nanmean(dim=0)).nan_to_num()
    return (series / series.std(dim=0).clamp_min(1e-12)).float()


def train(
    device: str,
    batch_size: int,
    hidden: int,
    layers: int,
    sequence: int,
    data: str | None = None,
    least_s: float = 0,
) -> dict[str, Any]:
    """Trains for a few steps, and reports the peaks. `least_s` keeps it going, for an observer that polls slowly."""
    started = start(device)
    series = read_series(data, sequence + 1) if data else torch.randn(4 * sequence, GENERATED_FEATURES)
    windows = series.unfold(0, sequence + 1, 1).transpose(1, 2)
    with started:
        model = Forecaster(series.shape[1], hidden, layers).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses: list[float] = []
    until = time.monotonic() + least_s
    while len(losses) < STEPS or time.monotonic() < until:
        batch = windows[torch.randint(len(windows), (batch_size,))].to(started)
        loss = nn.functional.mse_loss(model(batch[:, :-1]), batch[:, 1:])
        torch.autograd.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    if not all(map(math.isfinite, losses)):
        raise FloatingPointError(f"the training loss is not finite: {losses}")
    return {"losses": losses, "features": series.shape[1], **peaks(started)}
