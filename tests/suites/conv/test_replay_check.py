"""The reference and its limits, with real PyTorch on the CPU."""

import math

import pytest
from hypothesis import given, settings

from gpubench_ops.suites.conv.names import use_named
from gpubench_ops.suites.conv.replay import request_for
from tests.suites.conv.test_selection import uses

torch = pytest.importorskip("torch")

from gpubench_ops.suites.conv.workloads import conv_errors, conv_pass  # noqa: E402
from gpubench_ops.suites.conv.workloads.conv_errors import error_of, limit_of  # noqa: E402

each_direction = pytest.mark.parametrize("direction", ["fwd", "bwd_data", "bwd_weights"])
each_precision = pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])


def pass_of(use, direction):
    use = use_named(use) if isinstance(use, str) else use
    return conv_pass.Pass(**request_for(use._replace(direction=direction)), device=torch.device("cpu"))


@each_direction
@settings(max_examples=40)
@given(use=uses())
def test_the_reference_is_torchs_own_in_float64_and_rounding_is_allowed(use, direction):
    one = pass_of(use, direction)
    assert error_of(one, one.run()) < limit_of(one) / 2
    exact = pass_of(use, direction)
    exact.x, exact.w, exact.dy = (tensor.double().contiguous() for tensor in (one.x, one.w, one.dy))
    assert error_of(one, exact.run()) < 1e-12


@each_direction
@each_precision
def test_faults_are_beyond_the_limit_in_any_part(precision, direction, monkeypatch):
    monkeypatch.setattr(conv_pass, "CHUNK", 1)
    one = pass_of(f"{precision} n3 c16 i9x9 k16 f3x3 p1x1", direction)
    right = one.run()
    assert error_of(one, right) < limit_of(one)
    for fault in (1.5, math.nan, math.inf):
        wrong = right.clone()
        wrong[-1, -1, -1, -1] += fault
        assert error_of(one, wrong) > limit_of(one)
    assert error_of(one, right * 1.05) > limit_of(one)


def test_tf32_is_wrong_only_where_it_cannot_have_been_chosen(monkeypatch):
    one, cut = (pass_of("fp32 n2 c64 i9x9 k16 f3x3", "fwd") for _ in range(2))
    cut.x, cut.w = ((tensor.view(torch.int32) & -(2**13)).view(torch.float32) for tensor in (one.x, one.w))
    error = error_of(one, cut.run())
    assert error > limit_of(one)
    monkeypatch.setattr(conv_errors, "may_use_tf32", lambda device: True)
    assert error < limit_of(one) / 2


def test_a_gradient_that_is_rounded_after_each_sample_is_allowed():
    one = pass_of("bf16 n2048 c4 i2x2 k4 f1x1", "bwd_weights")
    total = torch.zeros_like(one.w)
    for dy, x in zip(one.dy, one.x, strict=True):
        total += torch.einsum("khw,chw->kc", dy, x)[..., None, None]
    assert conv_errors.LIMITS["bf16"] < error_of(one, total) < limit_of(one) / 2


def test_each_tensor_has_its_own_layout():
    one = pass_of("fp16 NHWC/NCHW/NHWC n2 c4 i5x5 k4 f3x3", "fwd")
    assert [tensor.stride(1) == 1 for tensor in (one.x, one.w, one.dy)] == [True, False, True]
