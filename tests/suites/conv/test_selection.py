"""Which convolutions are replayed, and the names that their series go by."""

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from gpubench_ops.errors import InputError
from gpubench_ops.suites.conv.geometry import Call
from gpubench_ops.suites.conv.logs import read_lines
from gpubench_ops.suites.conv.miopen import command_for
from gpubench_ops.suites.conv.names import name_of, use_named
from gpubench_ops.suites.conv.records import CHANNELS_FIRST, CHANNELS_LAST
from gpubench_ops.suites.conv.selection import choose, offer_of, remember


@pytest.fixture
def offer(tmp_path):
    def of(*commands, max_mib=4096):
        (tmp_path / "list").write_text("\n".join(commands))
        return offer_of([tmp_path / "list"], max_mib)

    return of


def batches(*numbers):
    return [f"conv -n {number}" for number in numbers]


@st.composite
def uses(draw):
    ndim, groups, small = draw(st.sampled_from([2, 3])), draw(st.integers(1, 3)), st.integers(1, 3)
    kernel, stride, dilation = (draw(st.tuples(*[small] * ndim)) for _ in range(3))
    source, padding = (draw(st.tuples(*[st.integers(*ends)] * ndim)) for ends in ((1, 9), (0, 2)))
    assume(all(i + 2 * p > d * (k - 1) for i, p, d, k in zip(source, padding, dilation, kernel, strict=True)))
    counts = (groups, draw(small), groups * draw(small), groups * draw(small))
    layouts = draw(st.tuples(*[st.sampled_from([CHANNELS_FIRST[ndim], CHANNELS_LAST[ndim]])] * 3))
    call = Call(*counts, kernel, source, stride, dilation, padding, layouts=layouts)
    return call.use("", draw(st.sampled_from(["fp32", "fp16", "bf16"])), "fwd")


@given(uses())
def test_a_name_and_a_command_each_say_all_of_a_convolution(use):
    assert use_named(name_of(use)) == use
    assert read_lines([command_for(use)], "", "log").uses == {use}


def test_the_form_of_a_name_stays(offer):
    command = "convfp16 -n 8 -c 64 -H 56 -W 28 -k 128 -p 1 -u 2 -v 2 -j 3 -g 4 -I NHWC -f NHWC -O NHWC"
    assert set(offer(command, "conv -n 1").uses) == {
        "fp16 NHWC n8 c64 i56x28 k128 f3x3 p1x0 s2x2 d1x3 g4",
        "fp32 n1 c3 i32x32 k32 f3x3",
    }


def test_each_kind_gets_a_place_however_rare(offer):
    rare = [
        "convfp16 -n 1",
        "conv -n 1 -g 3 -k 3",
        "conv -n 1 -u 2",
        "conv -n 1 --spatial_dim 3",
        "conv -I NHWC",
    ]
    assert set(choose(offer(*batches(*range(1, 200)), *rare), 6)) > set(offer(*rare).uses)


def test_a_changed_dataset_keeps_what_has_a_history(offer):
    first = choose(offer(*batches(*range(1, 11))), 5)
    larger = offer(*batches(*range(1, 300)), "convfp16 -n 1")
    assert set(choose(larger, 5)) != set(first)
    remember(first)
    assert choose(larger, 5) == first
    assert choose(larger, 6) == [*first, "fp16 n1 c3 i32x32 k32 f3x3"]

    without = larger._replace(uses={name: use for name, use in larger.uses.items() if name != first[0]})
    remember(meanwhile := choose(without, 5))
    assert (meanwhile[:4], len(meanwhile)) == (first[1:], 5)
    assert choose(larger, 5) == first


def test_what_is_too_large_gets_a_smaller_batch_or_is_counted(offer):
    sizes = "-c 64 -k 64 -H 64 -W 64 -y 1 -x 1"  # 2 MiB a sample, and 12 for the reference
    found = offer(
        f"conv -n 4096 {sizes}",
        "conv -n 2",
        "conv -n 1 -H 30000 -W 30000",
        "convint8 -n 1",
        "conv -f CHWN",
        "conv -n x",
        max_mib=100,
    )
    assert found.cut == {"fp32 n16 c64 i64x64 k64 f1x1"} < set(found.uses)
    assert found.left_out == {
        "in int8": 1,
        "in the layout NCHW/CHWN/NCHW": 1,
        "over max_mib with a batch of 1": 1,
        "unusable in the log": 1,
    }


def test_a_list_with_nothing_to_replay_is_an_error(offer):
    with pytest.raises(InputError, match="list: no convolution can be replayed: 1 in int8"):
        offer("convint8 -n 1")
