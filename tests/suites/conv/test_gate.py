import pytest

from gpubench_ops.suites.conv.gate import refusals
from gpubench_ops.suites.conv.records import ConvCollection, ConvConfig, ConvShape, ConvSource, ConvUse

FLAT = ConvShape(2, 8, 6, 4, (3, 5), (56, 40), (28, 32), (2, 1), (1, 3), (1, 2))
DEEP = ConvShape(1, 1, 8, 3, (3, 1, 1), (9, 7, 7), (4, 7, 7), (2, 1, 1), (1, 1, 1), (0, 0, 0))
COVERED = (ConvSource(name="a", shapes=1),)


def judge(*shapes, before=(), sources=COVERED, configs=(), allow_shrink=False):
    uses = tuple(ConvUse(shape, "m", "fp32", "fwd") for shape in shapes)
    collection = ConvCollection(method="trace", configs=configs, sources=sources, uses=uses)
    return refusals(collection, before, allow_shrink=allow_shrink)


@pytest.mark.parametrize("shapes", [[FLAT], [DEEP], [FLAT, DEEP._replace(batch=2**31 - 1)]])
def test_sound_rows_pass(shapes):
    assert judge(*shapes) == []


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        (FLAT._replace(batch=1, output=(27, 32)), "output height"),
        (FLAT._replace(batch=1, output=(28, 33)), "output width"),
        (DEEP._replace(output=(5, 7, 7)), "output depth"),
        (FLAT._replace(in_channels=7), "divide the input channels"),
        (FLAT._replace(out_channels=9), "divide the output channels"),
        (FLAT._replace(batch=0), "below 1"),
        (FLAT._replace(padding=(-1, 2), output=(26, 32)), "negative"),
        (FLAT._replace(batch=2**31), "beyond int32"),
    ],
)
def test_each_fault_is_named(shape, reason):
    (refusal,) = judge(FLAT, shape)
    assert reason in refusal


def test_rows_that_the_loader_cannot_tell_apart():
    assert any("appears twice" in refusal for refusal in judge(FLAT, FLAT._replace(output=(1, 1))))


def test_every_configuration_must_be_covered():
    configs = tuple(ConvConfig(name=name, model="m", batch=1, channels=3, size=(8, 8)) for name in "abc")
    (refusal,) = judge(FLAT, configs=configs, sources=(*COVERED, ConvSource(name="b", error="it crashed")))
    assert refusal.endswith("b (it crashed); c (never run)")


def test_nothing_at_all_is_refused_even_where_shrinking_is_allowed():
    assert judge(sources=(), allow_shrink=True) == ["there is no configuration or log"]


def test_each_file_may_shrink_only_a_little():
    many = [FLAT._replace(batch=batch) for batch in range(1, 101)]
    assert judge(*many[:98], before=many) == []
    assert "from 100 to 97 rows" in judge(*many[:97], before=many)[0]
    assert "3d_dataset.csv from 1 to 0 rows" in judge(*many, before=[*many, DEEP])[0]
    assert judge(FLAT, before=many, allow_shrink=True) == []
