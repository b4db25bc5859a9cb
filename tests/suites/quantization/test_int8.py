import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from gpubench_ops.suites.quantization.workloads import tft  # noqa: E402
from gpubench_ops.suites.quantization.workloads.int8 import quantize, quantize_tensor, stored_bytes  # noqa: E402

SMALL = {"input": 16, "hidden": 32, "layers": 2, "batch": 4}


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def first(output):
    return output[0] if isinstance(output, tuple) else output


@given(st.integers(0, 1000))
def test_each_channel_is_rounded_to_half_a_step_of_its_own(seed):
    torch.manual_seed(seed)
    weight = torch.randn(6, 20) * torch.tensor([0, 1e-6, 1e-2, 1, 50, 1e6])[:, None]
    values, scale = quantize_tensor(weight)
    assert values.dtype == torch.int8
    assert values.abs().amax(dim=1).tolist() == [0, 127, 127, 127, 127, 127]
    assert ((values * scale - weight).abs() <= 0.501 * scale).all()


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Linear(64, 64), (4, 64)),
        (lambda: nn.Conv2d(16, 16, 3), (2, 16, 8, 8)),
        (lambda: nn.ConvTranspose1d(16, 24, 4), (2, 16, 8)),
        (lambda: nn.LSTM(64, 64, num_layers=2, bidirectional=True), (5, 2, 64)),
        (lambda: nn.GRU(64, 64), (5, 2, 64)),
        (lambda: nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), (2, 5, 64)),
    ],
)
def test_layers_keep_their_output_and_no_float_copy(build, shape):
    model, x = build().eval(), torch.randn(shape)
    small = quantize(copy.deepcopy(model)).to("cpu")
    expected = first(model(x))
    for _ in range(2):
        assert 0 < (first(small(x)) - expected).norm() / expected.norm() < 0.02
    assert 3 < stored_bytes(model) / stored_bytes(small) < 4
    assert not any(getattr(module, "_flat_weights", None) for module in small.modules())


def test_tied_weights_are_stored_once():
    model = nn.Sequential(nn.Embedding(100, 64), nn.Linear(64, 100, bias=False))
    model[1].weight = model[0].weight
    assert stored_bytes(quantize(model)) == 100 * 64 + 100 * 4


def test_a_model_with_nothing_to_quantize_is_refused():
    with pytest.raises(ValueError, match="weight matrix"):
        quantize(nn.LayerNorm(8))


def test_the_forecast_has_its_shape_and_depends_on_every_input_and_weight():
    model, inputs = tft.build(**SMALL)
    with torch.enable_grad():
        output = model(*(tensor.requires_grad_() for tensor in inputs))
        output.square().sum().backward()
    assert output.shape == (4, 10, 9)
    assert all(tensor.grad.any() for tensor in inputs)
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_forecast_does_not_see_later_days():
    model, (static, known, unknown) = tft.build(**SMALL)
    changed = known.clone()
    changed[:, -1] += 5
    before, after = model(static, known, unknown), model(static, changed, unknown)
    assert torch.allclose(before[:, :-1], after[:, :-1], atol=1e-5)
    assert not torch.allclose(before[:, -1], after[:, -1], atol=1e-3)
