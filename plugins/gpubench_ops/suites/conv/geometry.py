"""Turns any convolution call into the forward 2D or 3D problem that a dataset row can hold."""

from typing import NamedTuple

from gpubench_ops.suites.conv.records import INT32_MAX, ConvDirection, ConvShape, ConvUse, Sizes, layout_name

_MIRRORED: dict[ConvDirection, ConvDirection] = {
    "fwd": "bwd_data",
    "bwd_data": "fwd",
    "bwd_weights": "bwd_weights",
}


class UnusableError(ValueError):
    """A convolution that no row can describe. Callers count and report it."""


class Call(NamedTuple):
    """A convolution as its caller stated it. `output` is given where something really computed it."""

    groups: int
    batch: int
    out_channels: int
    in_channels: int
    kernel: Sizes
    input: Sizes
    stride: Sizes
    dilation: Sizes
    padding: Sizes
    transposed: bool = False
    output_padding: Sizes = ()
    output: Sizes | None = None
    layouts: tuple[str, ...] = ()  # of input, filter and output

    def use(self, model: str, precision: str, direction: ConvDirection) -> ConvUse:
        """Returns this call as the use of a forward shape.

        A transposed convolution is the backward-data pass of the convolution with its ends swapped.
        """
        self._check()
        output = self.output or self._computed_output()
        if min(output) < 1:
            raise UnusableError(f"the output would be {'x'.join(map(str, output))}")
        ends = [(self.in_channels, self.input), (self.out_channels, output)]
        (in_channels, source), (out_channels, target) = reversed(ends) if self.transposed else ends
        # ROCm runs a 1D convolution as a 2D one of height 1.
        one, zero = ((1,), (0,)) if len(self.kernel) == 1 else ((), ())
        sizes = (one + axes for axes in (self.kernel, source, target, self.stride, self.dilation))
        kernel, source, target, stride, dilation = sizes
        shape = ConvShape(
            self.groups, self.batch, out_channels, in_channels,
            kernel, source, target, stride, dilation, zero + self.padding,
        )  # fmt: skip
        if max(*shape[:4], *(size for axes in shape[4:] for size in axes)) > INT32_MAX:
            raise UnusableError("a size does not fit in 32 bits")
        layout = layout_name(self.layouts[::-1] if self.transposed else self.layouts, shape.ndim)
        return ConvUse(
            shape, model, precision, _MIRRORED[direction] if self.transposed else direction, layout
        )

    def _check(self) -> None:
        if not 1 <= len(self.kernel) <= 3:
            raise UnusableError(f"it has {len(self.kernel)} spatial dimensions")
        for name in ("groups", "batch", "out_channels", "in_channels"):
            if getattr(self, name) < 1:
                raise UnusableError(f"{name} is {getattr(self, name)}; it must be at least 1")
        for name, least in (("kernel", 1), ("input", 1), ("stride", 1), ("dilation", 1), ("padding", 0)):
            if min(getattr(self, name)) < least:
                raise UnusableError(f"{name} is {getattr(self, name)}; each must be at least {least}")
        if self.in_channels % self.groups or self.out_channels % self.groups:
            raise UnusableError(
                f"{self.groups} groups do not divide {self.in_channels} input "
                f"and {self.out_channels} output channels"
            )
        if self.transposed and not all(
            0 <= extra < stride for extra, stride in zip(self.output_padding, self.stride, strict=True)
        ):
            raise UnusableError(
                f"no forward convolution mirrors output padding {self.output_padding} at stride {self.stride}"
            )

    def _computed_output(self) -> Sizes:
        output = []
        for axis, (size, stride, pad) in enumerate(zip(self.input, self.stride, self.padding, strict=True)):
            reach = self.dilation[axis] * (self.kernel[axis] - 1) + 1
            if self.transposed:
                output.append((size - 1) * stride - 2 * pad + reach + self.output_padding[axis])
            else:
                output.append((size + 2 * pad - reach) // stride + 1)
        return tuple(output)
