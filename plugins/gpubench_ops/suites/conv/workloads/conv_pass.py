"""One pass of one convolution: its random operands, the call that is timed, and its float64 reference."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from math import prod

import torch

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
CHUNK = 2**24  # elements that the reference takes at once, unless one sample has more


@dataclass
class Pass:
    direction: str
    precision: str
    channels_last: list[bool]  # of input, filter and output
    groups: int
    batch: int
    out_channels: int
    in_channels: int
    kernel: list[int]
    input: list[int]
    output: list[int]
    stride: list[int]
    dilation: list[int]
    padding: list[int]
    device: torch.device

    def __post_init__(self) -> None:
        torch.manual_seed(0)
        sizes = (
            (self.batch, self.in_channels, *self.input),
            (self.out_channels, self.in_channels // self.groups, *self.kernel),
            (self.batch, self.out_channels, *self.output),
        )
        self.x, self.w, self.dy = map(self._random, sizes, self.channels_last)

    @property
    def terms(self) -> int:
        """The most products that add up to one element of the result."""
        if self.direction == "bwd_weights":
            return self.batch * prod(self.output)
        channels = self.in_channels if self.direction == "fwd" else self.out_channels
        return channels // self.groups * prod(self.kernel)

    def _random(self, size: tuple[int, ...], channels_last: bool) -> torch.Tensor:
        """Scaled so that results are about 1, and half types neither overflow nor underflow."""
        last = torch.channels_last if len(size) == 4 else torch.channels_last_3d
        layout = last if channels_last else torch.contiguous_format
        tensor = torch.empty(size, dtype=DTYPES[self.precision], device=self.device, memory_format=layout)
        return tensor.normal_(std=self.terms**-0.25)

    def run(self) -> torch.Tensor:
        how = (None, self.stride, self.padding, self.dilation, False, [0] * len(self.kernel), self.groups)
        if self.direction == "fwd":
            return torch.convolution(self.x, self.w, *how)
        wanted = [self.direction == "bwd_data", self.direction == "bwd_weights", False]
        result: torch.Tensor = torch.ops.aten.convolution_backward(self.dy, self.x, self.w, *how, wanted)[
            wanted[1]
        ]
        return result

    def beside_reference(self, result: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields the result and its reference, a part at a time."""
        step = max(1, CHUNK // (self.x[0].numel() + self.dy[0].numel()))
        parts = [slice(start, start + step) for start in range(0, self.batch, step)]
        if self.direction == "bwd_weights":
            total = self._reference(parts[0])
            for part in parts[1:]:
                total += self._reference(part)
            yield result, total
        else:
            yield from ((result[part], self._reference(part)) for part in parts)

    def _reference(self, part: slice) -> torch.Tensor:
        """A matrix product for each tap of the filter, so that it shares no kernel with the convolution library."""
        padding = [side for pad in reversed(self.padding) for side in (pad, pad)]
        x = torch.unflatten(torch.nn.functional.pad(self.x[part], padding).double(), 1, (self.groups, -1))
        dy = torch.unflatten(self.dy[part].double(), 1, (self.groups, -1))
        w = torch.unflatten(self.w.double(), 0, (self.groups, -1))
        result = {"fwd": dy, "bwd_data": x, "bwd_weights": w}[self.direction].zero_()
        for tap in product(*map(range, self.kernel)):
            axes = zip(tap, self.dilation, self.stride, self.output)  # noqa: B905 (this Python may be 3.9)
            seen = x[(..., *(slice(t * d, t * d + (size - 1) * s + 1, s) for t, d, s, size in axes))]  # type: ignore[index]
            weights = w[(..., *tap)]  # type: ignore[index]
            if self.direction == "fwd":
                dy += torch.einsum("ngc...,gkc->ngk...", seen, weights)
            elif self.direction == "bwd_data":
                seen += torch.einsum("ngk...,gkc->ngc...", dy, weights)
            else:
                weights += torch.einsum("ngk...,ngc...->gkc", dy, seen)
        if self.direction == "bwd_weights":
            return result.flatten(0, 1)
        inside = [slice(pad, -pad or None) for pad in self.padding] * (self.direction == "bwd_data")
        return result.flatten(1, 2)[(..., *inside)]
