"""A replayed convolution's name, such as `fp16 NHWC n8 c64 i56x56 k128 f3x3 p1x1`. It says all that there is to run."""

import re

from gpubench_ops.suites.conv.geometry import Call
from gpubench_ops.suites.conv.records import ConvUse, Sizes, layouts_in

_SIZES = re.compile(r" ([ncikfpsdg])([0-9x]+)")
_DEFAULTS = {"p": 0, "s": 1, "d": 1, "g": 1}


def name_of(use: ConvUse) -> str:
    """Series go by these names, so their form must never change."""
    shape = use.shape
    sizes = {
        "n": (shape.batch,), "c": (shape.in_channels,), "i": shape.input,
        "k": (shape.out_channels,), "f": shape.kernel,
        "p": shape.padding, "s": shape.stride, "d": shape.dilation, "g": (shape.groups,),
    }  # fmt: skip
    words = (key + "x".join(map(str, own)) for key, own in sizes.items() if set(own) != {_DEFAULTS.get(key)})
    return " ".join(filter(None, [use.precision, use.layout, *words]))


def use_named(name: str) -> ConvUse:
    """Returns the forward pass of the convolution with this name."""
    precision, _, layout = _SIZES.sub("", name).partition(" ")
    given = {key: tuple(map(int, text.split("x"))) for key, text in _SIZES.findall(name)}
    ndim = len(given["f"])
    sizes: dict[str, Sizes] = {key: (value,) * ndim for key, value in _DEFAULTS.items()} | given
    groups, batch, out_channels, in_channels = (sizes[key][0] for key in "gnkc")
    kernel, source, stride, dilation, padding = (sizes[key] for key in "fisdp")
    call = Call(groups, batch, out_channels, in_channels, kernel, source, stride, dilation, padding)
    return call._replace(layouts=tuple(layouts_in(layout, ndim))).use("", precision, "fwd")
