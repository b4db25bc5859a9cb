"""How far a pass's result is from its reference, and how far rounding alone can put it."""

from __future__ import annotations

import math
import os

import torch

from .conv_pass import Pass

# Sixteen roundings for TF32 and fp16, whose Winograd kernels lose several bits, and eight for bf16.
LIMITS = {"fp32": 1e-4, "tf32": 2**-7, "fp16": 2**-7, "bf16": 2**-5}
ONE_ELEMENT = 8  # times the limit: of a billion normal errors, the largest is about six times their RMS
LEAST_SCALE = 0.25  # results are about 1, and a few that happen to cancel must not shrink the yardstick
ROUNDED_SAMPLES = 64


def limit_of(one: Pass) -> float:
    # The float32 sum of a long reduction drifts, whatever the operands' type.
    drift = 4 * 2**-24 * math.sqrt(one.terms)
    if one.precision == "fp32":
        return LIMITS["tf32" if may_use_tf32(one.device) else "fp32"] + drift
    # Some kernels round the weights' gradient to its own type after each sample.
    roundings = one.batch / ROUNDED_SAMPLES if one.direction == "bwd_weights" else 1
    return LIMITS[one.precision] * math.sqrt(max(roundings, 1)) + drift


def may_use_tf32(device: torch.device) -> bool:
    """PyTorch lets fp32 convolutions use TF32 by default. AMD's GPUs all count as capable."""
    if device.type != "cuda":
        return False
    is_forbidden = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0" or torch.cuda.get_device_capability()[0] < 8
    return bool(torch.version.hip) or not is_forbidden


def error_of(one: Pass, result: torch.Tensor) -> float:
    """Returns the relative RMS error, or an eighth of the worst element's if that is more."""
    errors = []
    for part, reference in one.beside_reference(result):
        root = math.sqrt(reference.numel())
        scale = (torch.linalg.vector_norm(reference) / root).clamp(min=LEAST_SCALE)
        difference = (reference - part).abs_()
        errors.append(torch.linalg.vector_norm(difference) / root / scale)
        errors.append(difference.div_(reference.abs_().add_(scale)).max() / ONE_ELEMENT)
    worst = torch.stack(errors).max().item()
    return math.inf if math.isnan(worst) else worst
