"""The tracer against real forward passes, which are watched in another way: by module hooks."""

import json
import subprocess
import sys

import pytest

from gpubench_ops.shipped import INCLUDE
from gpubench_ops.suites.conv.configs import read_configs
from gpubench_ops.suites.conv.dataset import render_dataset
from gpubench_ops.suites.conv.logs import read_lines
from gpubench_ops.suites.conv.miopen import export_commands
from gpubench_ops.suites.conv.modes import IMAGE_MODELS, VIDEO_MODELS
from gpubench_ops.suites.conv.processes import WORKLOAD
from gpubench_ops.suites.conv.records import ConvConfig
from gpubench_ops.suites.conv.workload_output import ShapeCollector
from tests.suites.conv.ck_loader import load

pytestmark = pytest.mark.jobs

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")

OWN_MODELS = """
import torch
from torch import nn
from torch.nn import functional as F

class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.never_run = nn.Conv2d(7, 7, 7)
    def forward(self, x):
        print("chatter", end="")
        F.conv1d(x.flatten(2), torch.ones(4, 3, 5), stride=2, padding=1)
        F.conv2d(x, torch.ones(5, 3, 2, 2), padding="same")
        F.conv_transpose2d(x, torch.ones(3, 2, 3, 3), stride=2, output_padding=1, groups=3)
        F.conv_transpose2d(x, torch.ones(3, 2, 3, 3), dilation=2, output_padding=1)

class ReadsValues(nn.Module):
    def forward(self, x):
        return x if x.sum().item() else -x

def channels_last():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 1)
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)

def computed_width():
    return nn.Conv2d(3, int(torch.tensor(6).item()), 1)
"""


def config(model, size=(8, 10), batch=2, **more):
    return ConvConfig(**{"name": model, "model": model, "batch": batch, "channels": 3, "size": size, **more})


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trace")
    (folder / "mine.py").write_text(OWN_MODELS)
    own = (
        "mine:Functional",
        "mine.ReadsValues",
        "mine:computed_width",
        "mine:channels_last",
        "torch.nn:ReLU",
        "absent:Net",
        "resnet19",
    )
    configs = [
        *(config(model, (67, 96)) for model in IMAGE_MODELS),
        *(config(model, (5, 24, 33)) for model in VIDEO_MODELS),
        *(config(model, folder=folder) for model in own),
        config("alexnet", name="too small"),
        config("torchvision.models:resnet18", (4096, 4096), batch=100_000, name="terabytes"),
        *read_configs(sorted((INCLUDE / "conv").glob("*.csv"))),
    ]
    (folder / "configs.json").write_text(json.dumps([config.model_dump(mode="json") for config in configs]))
    subprocess.run([sys.executable, WORKLOAD, folder / "configs.json", folder / "report", "meta"], check=True)
    collector = ShapeCollector(configs, "trace")
    collector.read((folder / "report").read_text().splitlines(), "ended")
    return collector.collection()


def source(collection, name):
    return next(source for source in collection.sources if source.name == name)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", IMAGE_MODELS + VIDEO_MODELS)
def test_traced_shapes_are_those_of_a_real_forward_pass(traced, name):
    seen = set()

    def note(conv, inputs, output):
        counts = (conv.groups, len(output), conv.out_channels, conv.in_channels)
        sizes = (conv.kernel_size, inputs[0].shape[2:], output.shape[2:])
        seen.add((*counts, *map(tuple, sizes), conv.stride, conv.dilation, conv.padding))

    with torch.device("meta"):  # drawing random weights would take longer than the pass
        model = torchvision.models.get_model(name, weights=None)
    model.to_empty(device="cpu").eval()
    for tensor in model.state_dict().values():
        tensor.zero_()
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
            module.register_forward_hook(note)
    with torch.no_grad():
        model(torch.rand(2, 3, *next(config.size for config in traced.configs if config.name == name)))
    uses = [use for use in traced.uses if use.model == name and use.precision == "fp32"]
    assert {use.shape for use in uses} == seen != set()


@pytest.mark.parametrize("ndim", [2, 3])
def test_every_rows_output_size_is_what_torch_computes(traced, ndim):
    data = render_dataset(traced.uses, ndim)
    problems, skipped = load(data, ndim)
    assert problems and not skipped
    convolve = {2: torch.nn.functional.conv2d, 3: torch.nn.functional.conv3d}[ndim]
    for row, line in zip(problems, data.splitlines()[3:], strict=True):
        source = torch.empty(row["N"], row["G"] * row["C"], *row["input"], device="meta")
        weight = torch.empty(row["G"] * row["K"], row["C"], *row["kernel"], device="meta")
        output = convolve(source, weight, None, row["stride"], row["left"], row["dilation"], row["G"])
        assert list(output.shape[2:]) == [int(cell) for cell in line.split(b",")[5 + 2 * ndim :][:ndim]]


def test_export_then_import_gives_the_same_shapes(traced):
    assert {use.shape for use in read_lines(export_commands(traced.uses), "m", "log").uses} == traced.shapes


def test_functional_calls_count_and_idle_modules_do_not(traced):
    assert {(*use.shape[:7], use.direction) for use in traced.uses if use.model == "mine:Functional"} == {
        (1, 2, 4, 3, (1, 5), (1, 80), (1, 39), "fwd"),
        (1, 2, 5, 3, (2, 2), (9, 11), (8, 10), "fwd"),  # torch pads unevenly before it convolves
        (3, 2, 3, 6, (3, 3), (18, 22), (8, 10), "bwd_data"),
    }
    (left_out,) = source(traced, "mine:Functional").left_out
    assert "output padding" in left_out


def test_each_failure_stays_with_its_configuration(traced):
    errors = {source.name: source.error for source in traced.sources if source.error}
    assert set(errors) == {"mine.ReadsValues", "torch.nn:ReLU", "absent:Net", "resnet19", "too small"}
    assert "no model 'resnet19'" in errors["resnet19"]
    assert "no convolution" in errors["torch.nn:ReLU"]
    assert len(traced.sources) == len(traced.configs)


def test_precisions_and_versions(traced):
    assert {use.precision for use in traced.uses if use.model == "convnext_tiny"} == {"bf16"}
    assert (traced.torch, traced.torchvision) == (torch.__version__, torchvision.__version__)


def test_layouts_are_the_models_own(traced):
    assert [use.layout for use in traced.uses if use.model == "mine:channels_last"] == ["NHWC"] * 2
    assert {use.layout for use in traced.uses if use.model in ("resnet50", "mobilenet_v3_small")} == {""}
