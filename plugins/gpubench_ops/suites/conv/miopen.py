"""One MIOpenDriver command line, read as the driver reads it, and written as MIOpen logs it."""

import re
from collections.abc import Iterable, Sequence

from gpubench_ops.suites.conv.geometry import Call, UnusableError
from gpubench_ops.suites.conv.records import CHANNELS_FIRST, ConvDirection, ConvUse, Sizes, layouts_in

COMMANDS_FILE = "miopen_driver_commands.txt"
PRECISIONS = {
    "conv": "fp32",
    "convfp16": "fp16",
    "convbfp16": "bf16",
    "convint8": "int8",
    "convfp8": "fp8",
    "convbfp8": "bf8",
}
_VERBS = {precision: verb for verb, precision in PRECISIONS.items()}
_DIRECTION_BITS: dict[ConvDirection, int] = {"fwd": 1, "bwd_data": 2, "bwd_weights": 4}

# Long name: short name and the driver's default.
_FLAGS = {
    "spatial_dim": ("_", "2"), "forw": ("F", "0"), "mode": ("m", "conv"), "pad_mode": ("z", "default"),
    "batchsize": ("n", "100"), "group_count": ("g", "1"),
    "in_channels": ("c", "3"), "out_channels": ("k", "32"),
    "in_d": ("!", "32"), "in_h": ("H", "32"), "in_w": ("W", "32"),
    "fil_d": ("@", "3"), "fil_h": ("y", "3"), "fil_w": ("x", "3"),
    "conv_stride_d": ("#", "1"), "conv_stride_h": ("u", "1"), "conv_stride_w": ("v", "1"),
    "dilation_d": ("^", "1"), "dilation_h": ("l", "1"), "dilation_w": ("j", "1"),
    "pad_d": ("$", "0"), "pad_h": ("p", "0"), "pad_w": ("q", "0"),
    "trans_output_pad_d": ("%", "0"), "trans_output_pad_h": ("Y", "0"), "trans_output_pad_w": ("X", "0"),
}  # fmt: skip
_LAYOUT_FLAGS = {"in_layout": "I", "fil_layout": "f", "out_layout": "O"}
# These leave the shape alone. They are listed so that a mistyped flag cannot pass as a default.
_OTHER_FLAGS = {
    "pad_val": "r", "iter": "i", "verify": "V",
    "verification_cache": "C", "time": "t", "wall": "w", "search": "s", "printconv": "P", "dump_output": "o",
    "in_data": "d", "weights": "e", "bias": "b", "in_bias": "a", "dout_data": "D", "solution": "S",
    "tensor_vect": "Z", "vector_length": "L", "gpualloc": "G", "math_type": "M",
    "in_cast_type": "U", "out_cast_type": "T", "wei_cast_type": "R",
}  # fmt: skip
_SHORT = {**{name: short for name, (short, _) in _FLAGS.items()}, **_LAYOUT_FLAGS, **_OTHER_FLAGS}
_NAMES = {spelling: name for name, short in _SHORT.items() for spelling in (f"--{name}", f"-{short}")}
_LOGGED_ORDER = (
    "batchsize", "in_channels", "in_d", "in_h", "in_w", "out_channels", "fil_d", "fil_h", "fil_w",
    "pad_d", "pad_h", "pad_w", "conv_stride_d", "conv_stride_h", "conv_stride_w",
    "dilation_d", "dilation_h", "dilation_w", "spatial_dim", "mode", "group_count",
)  # fmt: skip
_ONLY_3D = {name for name in _LOGGED_ORDER if name.endswith("_d")} | {"spatial_dim"}
_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")
_LAYOUT = re.compile(r"[NCDHW]{4,5}(?:c[0-9]{0,2})?")


def parse_command(words: Sequence[str], model: str, *, logged: bool = False) -> list[ConvUse]:
    """Reads the words after `MIOpenDriver`, one use per direction. `logged`: MIOpen itself wrote them."""
    if words[0] not in PRECISIONS:
        raise UnusableError(f"unknown precision in {words[0]!r}")
    given = _read_flags(words[1:])
    if logged and _is_cut_off(given):
        raise UnusableError("the line is cut off")
    flags = {**{name: default for name, (_, default) in _FLAGS.items()}, **given}
    call = _call(flags)
    if logged and call.transposed:
        # The logger prints the filter's second dimension here, which is per group.
        call = call._replace(out_channels=call.out_channels * call.groups)
    bits = _integer(flags, "forw")
    if not 0 <= bits <= 7:
        raise UnusableError(f"--forw is {bits}; it must be 0 or a sum of 1, 2 and 4")
    directions = [direction for direction, bit in _DIRECTION_BITS.items() if not bits or bits & bit]
    return [call.use(model, PRECISIONS[words[0]], direction) for direction in directions]


def export_commands(uses: Iterable[ConvUse]) -> list[str]:
    """One command per distinct shape, precision, direction and layout."""
    return list(map(command_for, sorted({use._replace(model="") for use in uses})))


def command_for(use: ConvUse) -> str:
    """The line is safe to paste in a shell."""
    shape = use.shape
    flags: dict[str, object] = {
        "batchsize": shape.batch,
        "in_channels": shape.in_channels,
        "out_channels": shape.out_channels,
        "spatial_dim": shape.ndim,
        "mode": "conv",
        "group_count": shape.groups,
    }
    per_axis = {"in": shape.input, "fil": shape.kernel, "pad": shape.padding}
    for stem, sizes in {**per_axis, "conv_stride": shape.stride, "dilation": shape.dilation}.items():
        flags.update(zip(_axis_names(stem, shape.ndim), sizes, strict=True))
    *sizes_given, mode, groups = (
        f"--{name} {flags[name]}" if name in _ONLY_3D else f"-{_SHORT[name]} {flags[name]}"
        for name in _logged_order(shape.ndim)
    )
    layouts = zip(_LAYOUT_FLAGS, layouts_in(use.layout, shape.ndim), strict=True)
    unusual = [f"--{name} {layout}" for name, layout in layouts if layout != CHANNELS_FIRST[shape.ndim]]
    words = " ".join([_VERBS[use.precision], *sizes_given, *unusual, mode, groups])
    return f"MIOpenDriver {words} -F {_DIRECTION_BITS[use.direction]} -t 1"


def render_commands(uses: Iterable[ConvUse]) -> bytes:
    return "".join(f"{command}\n" for command in export_commands(uses)).encode()


def _read_flags(words: Sequence[str]) -> dict[str, str]:
    flags = {}
    rest = iter(words)
    for word in rest:
        spelling, _, attached = word.partition("=")
        if spelling not in _NAMES:
            raise UnusableError(f"unknown flag {word[:40]!r}")
        value = attached or next(rest, None)
        if value is None or value in _NAMES:
            raise UnusableError(f"{spelling} has no value")
        flags[_NAMES[spelling]] = value
    return flags


def _logged_order(ndim: int) -> list[str]:
    return [name for name in _LOGGED_ORDER if ndim == 3 or name not in _ONLY_3D]


def _is_cut_off(given: dict[str, str]) -> bool:
    """Tells whether a logged line ends early. The logger prints every size, so defaults must not fill one in."""
    names = [name for name in given if name not in _LAYOUT_FLAGS]
    return names == _logged_order(3 if "in_d" in given else 2)[: len(names)]


def _axis_names(stem: str, ndim: int) -> list[str]:
    return [f"{stem}_{axis}" for axis in "dhw"[-ndim:]]


def _integer(flags: dict[str, str], name: str) -> int:
    if not _INTEGER.fullmatch(flags[name]):
        raise UnusableError(f"--{name} is {flags[name][:40]!r}, not a whole number")
    return int(flags[name])


def _layout(flags: dict[str, str], name: str, ndim: int) -> str:
    given = flags.get(name, CHANNELS_FIRST[ndim])
    layout = given if given[:1].isupper() else given.upper()
    if not _LAYOUT.fullmatch(layout):
        raise UnusableError(f"--{name} is {given[:40]!r}, not a layout such as NHWC")
    return layout


def _call(flags: dict[str, str]) -> Call:
    ndim = _integer(flags, "spatial_dim")
    if ndim not in (2, 3):
        raise UnusableError(f"--spatial_dim is {ndim}; it must be 2 or 3")
    for name, choices in (("mode", ("conv", "trans")), ("pad_mode", ("default", "same", "valid"))):
        if flags[name] not in choices:
            raise UnusableError(f"--{name} is {flags[name][:40]!r}; it must be one of {', '.join(choices)}")

    def sizes(stem: str) -> Sizes:
        return tuple(_integer(flags, name) for name in _axis_names(stem, ndim))

    call = Call(
        groups=max(_integer(flags, "group_count"), 1),  # as the driver does
        batch=_integer(flags, "batchsize"),
        out_channels=_integer(flags, "out_channels"),
        in_channels=_integer(flags, "in_channels"),
        kernel=sizes("fil"),
        input=sizes("in"),
        stride=sizes("conv_stride"),
        dilation=sizes("dilation"),
        padding=sizes("pad"),
        transposed=flags["mode"] == "trans",
        output_padding=sizes("trans_output_pad"),
        layouts=tuple(_layout(flags, name, ndim) for name in _LAYOUT_FLAGS),
    )
    return call._replace(padding=_padding(call, flags["pad_mode"]))


def _padding(call: Call, pad_mode: str) -> Sizes:
    """Returns the padding that the driver would use.

    The driver ignores the pad mode of transposed and dilated convolutions, and rounds `same` down.
    """
    dilated = set(call.dilation) != {1} and set(call.kernel) != {1}
    if pad_mode == "default" or call.transposed or dilated or min(call.stride) < 1:
        return call.padding
    if pad_mode == "valid":
        return (0,) * len(call.kernel)
    axes = zip(call.input, call.kernel, call.stride, strict=True)
    return tuple(max(kernel - (size % stride or stride), 0) // 2 for size, kernel, stride in axes)
