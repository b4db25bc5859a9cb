"""Symmetric per-channel INT8 weights for any module.

A weight is stored as int8 with one scale per output channel. It is widened only while its layer computes.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor, nn

LEVELS = 127
# A channel this short would gain little: its scale takes four bytes.
SHORTEST_CHANNEL = 8
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def quantize_tensor(weight: Tensor, axis: int = 0) -> tuple[Tensor, Tensor]:
    others = [dim for dim in range(weight.ndim) if dim != axis]
    largest = weight.abs().amax(dim=others, keepdim=True)
    scale = torch.where(largest > 0, largest / LEVELS, 1.0)
    return (weight / scale).round().clamp(-LEVELS, LEVELS).to(torch.int8), scale


def _widened(name: str) -> property:
    return property(lambda module: getattr(module, f"{name}_int8") * getattr(module, f"{name}_scale"))


class _Recurrent:
    """A recurrent layer that does not cache its weights.

    Torch's recurrent layers cache their weights in one float buffer, which would undo the saving.
    """

    _flat_weights: list[Any]
    _flat_weights_names: list[str]

    def flatten_parameters(self) -> None:
        """Does nothing. Torch's own would make the biases views of the float buffer, and so keep it alive."""

    def _init_flat_weights(self) -> None:
        self._flat_weights = []

    def _update_flat_weights(self) -> None:
        self._flat_weights = [getattr(self, name) for name in self._flat_weights_names]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "RNN module weights are not part of single contiguous")
                return super().forward(*args, **kwargs)  # type: ignore[misc]
        finally:
            self._flat_weights = []


def quantize(model: nn.Module) -> nn.Module:
    """Change `model` in place. Do it on the CPU, and the float weights never reach the GPU."""
    originals = list(model.parameters())  # Held so that no id below is reused.
    stored: dict[int, tuple[nn.Parameter, ...]] = {}  # Tied weights stay tied.
    for module in model.modules():
        axis = 1 if isinstance(module, TRANSPOSED) else 0
        properties = {}
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.ndim < 2 or not weight.is_floating_point():
                continue
            if weight.numel() < SHORTEST_CHANNEL * max(1, weight.shape[axis]):
                continue
            if id(weight) not in stored:
                parts = quantize_tensor(weight.detach(), axis)
                stored[id(weight)] = tuple(nn.Parameter(part, requires_grad=False) for part in parts)
            delattr(module, name)
            values, scale = stored[id(weight)]
            # The scale comes first: models often take their dtype from their first parameter.
            module.register_parameter(f"{name}_scale", scale)
            module.register_parameter(f"{name}_int8", values)
            properties[name] = _widened(name)
        if properties:
            bases = (_Recurrent, type(module)) if isinstance(module, nn.RNNBase) else (type(module),)
            module.__class__ = type(f"Int8{type(module).__name__}", bases, properties)
            if isinstance(module, _Recurrent):
                module._init_flat_weights()
    if not stored:
        raise ValueError(f"none of the model's {len(originals)} parameters is a weight matrix to quantize")
    return model


def stored_bytes(model: nn.Module) -> int:
    """Returns the size of a model's tensors. Each storage counts once and whole, whatever ties and views it has."""
    storages = [tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers())]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
