"""The Temporal Fusion Transformer (Lim et al., 2021), with its attention block stacked `layers` deep."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class TftShape:
    input: int = 64  # the width of each variable's embedding
    hidden: int = 256
    heads: int = 8
    layers: int = 6
    sequence: int = 50
    horizon: int = 10
    quantiles: int = 9
    static: int = 5
    known: int = 10
    unknown: int = 20
    batch: int = 32


class GateAddNorm(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.gate = nn.Linear(inputs, 2 * outputs)
        self.norm = nn.LayerNorm(outputs)

    def forward(self, x: Tensor, skip: Tensor) -> Any:
        return self.norm(nn.functional.glu(self.gate(x)) + skip)


class GatedResidual(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int, *, context: bool = False) -> None:
        super().__init__()
        self.first = nn.Linear(inputs, hidden)
        self.context = nn.Linear(hidden, hidden, bias=False) if context else None
        self.second = nn.Linear(hidden, hidden)
        self.skip = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs)
        self.out = GateAddNorm(hidden, outputs)

    def forward(self, x: Tensor, context: Tensor | None = None) -> Any:
        hidden = self.first(x)
        if self.context is not None:
            hidden = hidden + self.context(context)
        return self.out(self.second(nn.functional.elu(hidden)), self.skip(x))


class Embedding(nn.Module):
    """A linear map of its own for each real-valued variable."""

    def __init__(self, variables: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(variables, width))
        self.bias = nn.Parameter(torch.zeros(variables * width))

    def forward(self, x: Tensor) -> Tensor:
        return x.unsqueeze(-1) * self.weight + self.bias.view(x.shape[-1], -1)


class VariableSelection(nn.Module):
    def __init__(self, variables: int, shape: TftShape, *, context: bool) -> None:
        super().__init__()
        self.chooser = GatedResidual(variables * shape.input, shape.hidden, variables, context=context)
        self.each = nn.ModuleList(
            GatedResidual(shape.input, shape.hidden, shape.hidden) for _ in range(variables)
        )

    def forward(self, embedded: Tensor, context: Tensor | None = None) -> Any:
        shares = self.chooser(embedded.flatten(-2), context).softmax(dim=-1)
        return sum(
            shares[..., index, None] * network(embedded[..., index, :])
            for index, network in enumerate(self.each)
        )


class AttentionBlock(nn.Module):
    """Interpretable attention: the heads share their values and are averaged."""

    def __init__(self, shape: TftShape) -> None:
        super().__init__()
        self.heads = shape.heads
        self.query = nn.Linear(shape.hidden, shape.hidden)
        self.key = nn.Linear(shape.hidden, shape.hidden)
        self.value = nn.Linear(shape.hidden, shape.hidden // shape.heads)
        self.project = nn.Linear(shape.hidden // shape.heads, shape.hidden)
        self.gate = GateAddNorm(shape.hidden, shape.hidden)
        self.feed_forward = GatedResidual(shape.hidden, shape.hidden, shape.hidden)

    def forward(self, x: Tensor) -> Any:
        query, key = (
            part(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in (self.query, self.key)
        )
        scores = query @ key.transpose(-1, -2) / query.shape[-1] ** 0.5
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        attention = scores.masked_fill(later, -torch.inf).softmax(dim=-1).mean(dim=1)
        return self.feed_forward(self.gate(self.project(attention @ self.value(x)), x))


class TemporalFusionTransformer(nn.Module):
    def __init__(self, shape: TftShape) -> None:
        super().__init__()
        hidden = shape.hidden
        self.embed_static = Embedding(shape.static, shape.input)
        self.embed_known = Embedding(shape.known, shape.input)
        self.embed_unknown = Embedding(shape.unknown, shape.input)
        self.select_static = VariableSelection(shape.static, shape, context=False)
        self.select_past = VariableSelection(shape.known + shape.unknown, shape, context=True)
        self.select_future = VariableSelection(shape.known, shape, context=True)
        self.static_contexts = nn.ModuleList(GatedResidual(hidden, hidden, hidden) for _ in range(4))
        self.encoder = nn.LSTM(hidden, hidden, batch_first=True)
        self.decoder = nn.LSTM(hidden, hidden, batch_first=True)
        self.after_lstm = GateAddNorm(hidden, hidden)
        self.enrich = GatedResidual(hidden, hidden, hidden, context=True)
        self.blocks = nn.Sequential(*(AttentionBlock(shape) for _ in range(shape.layers)))
        self.before_output = GateAddNorm(hidden, hidden)
        self.output = nn.Linear(hidden, shape.quantiles)

    def forward(self, static: Tensor, known: Tensor, unknown: Tensor) -> Any:
        """`known` runs on through the horizon. Gives (batch, horizon, quantiles)."""
        now = unknown.shape[1]
        summary = self.select_static(self.embed_static(static))
        selection, enrichment, state, cell = (network(summary) for network in self.static_contexts)
        known = self.embed_known(known)
        observed = torch.cat([known[:, :now], self.embed_unknown(unknown)], dim=-2)
        past = self.select_past(observed, selection[:, None])
        future = self.select_future(known[:, now:], selection[:, None])
        encoded, memory = self.encoder(past, (state[None], cell[None]))
        decoded, _ = self.decoder(future, memory)
        local = self.after_lstm(torch.cat([encoded, decoded], dim=1), torch.cat([past, future], dim=1))
        attended = self.blocks(self.enrich(local, enrichment[:, None]))
        return self.output(self.before_output(attended[:, now:], local[:, now:]))


def build(**changes: int) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """The model, with random weights, and one batch of inputs."""
    shape = TftShape(**changes)
    inputs = (
        torch.randn(shape.batch, shape.static),
        torch.randn(shape.batch, shape.sequence + shape.horizon, shape.known),
        torch.randn(shape.batch, shape.sequence, shape.unknown),
    )
    return TemporalFusionTransformer(shape), inputs
