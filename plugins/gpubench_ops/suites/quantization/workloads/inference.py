"""Runs a model in F32 or INT8, and reports its memory, latency and output."""

from __future__ import annotations

import importlib
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ....runner.workloads.torch_memory import (
    MIB,
    BadInputError,
    describe,
    forget_host_peak,
    in_use_mib,
    peaks,
    start,
    synchronize,
)
from . import tft
from .int8 import quantize, stored_bytes

__all__ = ["describe", "infer"]

WARM_UPS = 2
MAX_OUTPUT_VALUES = 100_000


def build(factory: str | None, folder: str | None, batch_size: int) -> tuple[nn.Module, Any]:
    """Returns a model on the CPU and its inputs, from the `module:function` in `factory` or else the built-in one."""
    if factory is None:
        return tft.build(batch=batch_size)
    if folder:
        os.chdir(folder)
        sys.path.insert(0, folder)
    module, _, name = factory.partition(":")
    try:
        function = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise BadInputError(f"cannot load the model {factory}: {error}") from error
    built = function()
    if not (isinstance(built, tuple) and len(built) == 2 and isinstance(built[0], nn.Module)):
        raise BadInputError(f"{factory} must return (model, inputs), not {type(built).__name__}")
    return built[0], built[1]


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, torch.float32 if value.is_floating_point() else value.dtype)
    if isinstance(value, Mapping):
        return {key: moved(item, device) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(moved(item, device) for item in value)
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def call(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def sample_of(output: Any) -> list[float]:
    values: list[float] = []
    for tensor in tensors_in(output):
        flat = tensor.cpu().flatten()
        values += flat[:: 1 + len(flat) // MAX_OUTPUT_VALUES].double().tolist()
    return values


def infer(
    device: str,
    precision: str,
    inferences: int,
    batch_size: int,
    factory: str | None = None,
    folder: str | None = None,
) -> dict[str, Any]:
    started = start(device)
    model, inputs = build(factory, folder, batch_size)
    model = model.float().eval().requires_grad_(False)
    if precision == "int8":
        quantize(model)
    model, inputs = model.to(started), moved(inputs, started)
    forget_host_peak()  # Quantizing held both copies of the weights.
    latencies_ms = []
    with torch.no_grad():
        output = sample_of(call(model, inputs))
        for _ in range(WARM_UPS - 1):
            call(model, inputs)
        synchronize(started)
        levels_mib = [in_use_mib(started)]
        for _ in range(inferences):
            began = time.perf_counter()
            call(model, inputs)
            synchronize(started)
            latencies_ms.append(1000 * (time.perf_counter() - began))
            levels_mib.append(in_use_mib(started))
    return {
        "weights_mib": stored_bytes(model) / MIB,
        "levels_mib": levels_mib,
        "latencies_ms": latencies_ms,
        "output": output,
        **peaks(started),
    }
