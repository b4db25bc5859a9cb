"""An example of a model that a config CSV names by path."""

import torch
from torch import nn
from torch.nn import functional


class Upscaler(nn.Module):
    """Doubles a picture's size, then blurs each colour with a functional convolution."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Conv2d(3, 32, 5, padding="same")
        self.enlarge = nn.ConvTranspose2d(32, 3, 3, stride=2, padding=1, output_padding=1)

    def forward(self, picture: torch.Tensor) -> torch.Tensor:
        large = self.enlarge(self.features(picture).relu())
        blur = torch.full((3, 1, 3, 3), 1 / 9, dtype=large.dtype)
        return functional.conv2d(large, blur, padding=1, groups=3)
