"""The built-in model with a planted leak, loaded by int8_leak.py as any user's model would be."""

import torch
from torch import Tensor, nn

from gpubench_ops.suites.quantization.workloads import tft

LEAK_MIB = 10
_kept: list[Tensor] = []


def _leak(model: nn.Module, inputs: object, output: Tensor) -> None:
    _kept.append(torch.ones(LEAK_MIB * 2**20, dtype=torch.uint8, device=output.device))


def build() -> tuple[nn.Module, tuple[Tensor, ...]]:
    model, inputs = tft.build(batch=32 if torch.cuda.is_available() else 2)
    model.register_forward_hook(_leak)
    return model, inputs
