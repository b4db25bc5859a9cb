"""The built-in sets of configurations."""

from itertools import product
from typing import Literal, NamedTuple

from gpubench_ops.suites.conv.records import ConvConfig, Sizes

Mode = Literal["small", "half", "full"]

IMAGE_MODELS = (
    "resnet18", "resnet34", "resnet50",
    "mobilenet_v2", "mobilenet_v3_large", "mobilenet_v3_small",
    "vgg11", "vgg16", "vgg19",
    "alexnet", "googlenet",
    "densenet121", "densenet161",
    "squeezenet1_0", "squeezenet1_1",
    "shufflenet_v2_x1_0",
)  # fmt: skip
VIDEO_MODELS = ("r3d_18", "mc3_18", "r2plus1d_18")

_WIDE, _TALL = (224, 320), (320, 224)


class _Grid(NamedTuple):
    models: tuple[str, ...]
    batches: tuple[int, ...]
    pictures: tuple[int | Sizes, ...]  # a number is a square
    frames: tuple[int, ...] = ()


MODES: dict[Mode, tuple[_Grid, _Grid]] = {
    "small": (
        _Grid(IMAGE_MODELS[:3], (1, 8), (224, 256)),
        _Grid(VIDEO_MODELS[:1], (1, 4), (112,), (8,)),
    ),
    "half": (
        _Grid(IMAGE_MODELS, (1, 8, 32), (64, 224, 512, _WIDE, 227)),
        _Grid(VIDEO_MODELS, (1, 4, 8), (112, 224, _WIDE), (8, 16)),
    ),
    "full": (
        _Grid(IMAGE_MODELS, (1, 4, 8, 16, 32), (64, 128, 224, 256, 512, _WIDE, _TALL, 227, 299)),
        _Grid(VIDEO_MODELS, (1, 2, 4, 8), (112, 224, 256, _WIDE, _TALL), (8, 16, 32)),
    ),
}


def mode_configs(mode: Mode) -> list[ConvConfig]:
    configs = []
    for grid in MODES[mode]:
        pictures = [(picture, picture) if isinstance(picture, int) else picture for picture in grid.pictures]
        sizes = [(frames, *picture) for frames in grid.frames for picture in pictures] or pictures
        for model, batch, size in product(grid.models, grid.batches, sizes):
            if not _too_large(batch, size):
                name = config_name(model, batch, size, "fp32")
                configs.append(ConvConfig(name=name, model=model, batch=batch, channels=3, size=size))
    return configs


def config_name(model: str, batch: int, size: Sizes, precision: str) -> str:
    frames = f"_t{size[0]}" if len(size) == 3 else ""
    return f"{model}_b{batch}{frames}_{size[-2]}x{size[-1]}_{precision}"


def _too_large(batch: int, size: Sizes) -> bool:
    """Composable Kernel's own generator leaves these out."""
    if len(size) == 2:
        return batch > 16 and size[0] > 256
    frames, height, _ = size
    return (batch > 4 and frames > 16) or (batch > 2 and height > 224)
