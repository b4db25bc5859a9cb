"""Runs models forward and reports every convolution that reaches PyTorch's dispatcher.

    python conv_shapes.py CONFIGS.json REPORT DEVICE

On the `meta` device, tensors have sizes but no storage. On a GPU, stderr joins the report, so that what
MIOpen logs falls between the start and the end of the configuration that caused it.
"""

import importlib
import importlib.util
import json
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import TorchDispatchMode

MARK = "gpubench-conv: "
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
PRECISIONS = {dtype: name for name, dtype in DTYPES.items()}
LAYOUTS = {torch.channels_last: "NHWC", torch.channels_last_3d: "NDHWC"}
CONVOLUTIONS = {"convolution", "_convolution"}  # every nn.Conv* and F.conv* call ends in one of these


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[dict[str, Any]] = []
        self.exotic: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in CONVOLUTIONS:
            call = describe(args, result)
            if call not in self.calls:
                self.calls.append(call)
        elif "conv" in name and "convert" not in name:
            self.exotic.add(name)
        return result


def describe(args: Any, result: torch.Tensor) -> dict[str, Any]:
    source, weight, _bias, stride, padding, dilation, transposed, output_padding, groups = args[:9]
    ndim = weight.dim() - 2
    # PyTorch gives all three tensors this layout if either operand has it.
    channels_last = [
        LAYOUTS[form] for form in map(suggest_memory_format, (source, weight)) if form in LAYOUTS
    ]

    def per_axis(values: list[int]) -> list[int]:
        return list(values) * ndim if len(values) == 1 else list(values)

    return {
        "precision": PRECISIONS.get(source.dtype, str(source.dtype)),
        "groups": groups,
        "batch": source.shape[0],
        "out_channels": result.shape[1],
        "in_channels": source.shape[1],
        "kernel": weight.shape[2:],
        "input": source.shape[2:],
        "output": result.shape[2:],
        "stride": per_axis(stride),
        "dilation": per_axis(dilation),
        "padding": per_axis(padding),
        "transposed": transposed,
        "output_padding": per_axis(output_padding),
        "layouts": channels_last[:1] * 3,
    }


def is_own(model: str) -> bool:
    return ":" in model or "." in model


def find_factory(model: str, folder: str | None) -> Callable[[], Any]:
    """Returns the callable that builds a model: a torchvision name, `package.module:callable` or
    `file.py:callable`.
    """
    if not is_own(model):
        if model.lower() not in torchvision.models.list_models():
            raise LookupError(f"torchvision has no model {model!r}; name your own as module:callable")
        return lambda: torchvision_model(model.lower())
    where, _, attribute = model.rpartition(":" if ":" in model else ".")
    for place in (folder, str(Path.cwd())):
        if place and place not in sys.path:
            sys.path.append(place)
    module = (
        load_file(Path(folder or ".", where)) if where.endswith(".py") else importlib.import_module(where)
    )
    return attrgetter(attribute)(module)  # type: ignore[no-any-return]


def torchvision_model(name: str) -> Any:
    builder = torchvision.models.get_model_builder(name)
    # Segmentation and detection models would download their backbone's weights.
    has_backbone = any(kind in builder.__module__ for kind in (".segmentation.", ".detection."))
    return builder(weights=None, **({"weights_backbone": None} if has_backbone else {}))


def load_file(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"user_model_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"cannot import {path}")
    sys.path.append(str(path.parent))
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(config: dict[str, Any], device: torch.device) -> torch.nn.Module:
    factory = find_factory(config["model"], config.get("folder"))
    try:
        with device:
            model = factory()
    except (RuntimeError, NotImplementedError):
        if device.type != "meta":
            raise
        model = factory()  # its constructor reads the values of tensors, as RegNet's does
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{config['model']} gave a {type(model).__name__}, not a torch.nn.Module")
    return model.to(device=device, dtype=DTYPES[config["precision"]]).eval()


def forward(model: torch.nn.Module, config: dict[str, Any], device: torch.device) -> dict[str, Any]:
    size = (config["batch"], config["channels"], *config["size"])
    source = torch.zeros(size, dtype=DTYPES[config["precision"]], device=device)
    # Users' models may create tensors without naming a device. Watching for that slows every call.
    own_model = is_own(config["model"])
    with torch.no_grad(), device if own_model else nullcontext(), Recorder() as recorder:
        model(source)
    if device.type == "cuda":
        torch.cuda.synchronize()
    return {"calls": recorder.calls, "exotic": sorted(recorder.exotic)}


def main(configs_file: str, report_file: str, device_name: str) -> None:
    descriptor = os.open(report_file, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)

    def report(**fields: Any) -> None:
        # The first newline ends whatever a library left unfinished.
        os.write(descriptor, f"\n{MARK}{json.dumps(fields)}\n".encode())

    warnings.simplefilter("ignore", FutureWarning)
    device = torch.device(device_name)
    if device.type == "cuda" and not (torch.version.hip and torch.cuda.is_available()):
        sys.exit(f"torch {torch.__version__} has no ROCm GPU here, so MIOpen cannot run")
    if device.type == "cuda":
        os.dup2(descriptor, 2)
    report(torch=torch.__version__, torchvision=torchvision.__version__)
    built, model = None, None
    for config in json.loads(Path(configs_file).read_text(encoding="utf-8")):
        report(start=config["name"])
        try:
            wanted = (config["model"], config.get("folder"), config["precision"])
            if model is None or built != wanted:
                model = None  # frees the last one first
                built, model = wanted, build(config, device)
            outcome = forward(model, config, device)
        except Exception as error:
            outcome = {"error": f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"}
        report(end=config["name"], **outcome)


if __name__ == "__main__":
    main(*sys.argv[1:])
