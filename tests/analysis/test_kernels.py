import random

import pytest

from gpubench_ops.analysis.kernels import slowed_kernels

OLD = {"MUL_MAT": 1000.0, "GATED_DELTA_NET": 100.0, "ADD": 1.0, "NORM": 500.0, "ROPE": 20.0}


def pairs(new, count, seed=0):
    rng = random.Random(seed)
    return [
        tuple({name: time * rng.gauss(1, 0.003) for name, time in side.items()} for side in (OLD, OLD | new))
        for _ in range(count)
    ]


def test_kernels_are_ranked_by_the_time_they_added_and_have_intervals():
    slowed = slowed_kernels(pairs({"MUL_MAT": 1200, "GATED_DELTA_NET": 200, "ADD": 3, "CPY": 40}, 5))
    assert [kernel.name for kernel in slowed] == ["MUL_MAT", "GATED_DELTA_NET", "CPY"]
    for kernel, pct in zip(slowed, (20, 100), strict=False):
        assert kernel.change.low_pct < pct < kernel.change.high_pct
    assert (slowed[2].change, slowed[2].added_us) == (None, pytest.approx(40, abs=1))


@pytest.mark.parametrize(("fused_us", "added_us"), [(400, None), (420, None), (520, 100)])
def test_a_fused_kernel_is_named_only_for_what_it_costs_beyond_those_that_it_replaced(fused_us, added_us):
    both = pairs({"NORM": 100, "NORM_ROPE": fused_us, "GATED_DELTA_NET": 110}, 5)
    for _, new in both:
        del new["ROPE"]
    added = {kernel.name: kernel.added_us for kernel in slowed_kernels(both)}
    assert added.pop("GATED_DELTA_NET") == pytest.approx(10, abs=1)
    assert added == ({"NORM_ROPE": pytest.approx(added_us, abs=5)} if added_us else {})


def test_one_odd_profile_names_nothing():
    assert slowed_kernels(pairs({"ROPE": 130}, 1)) == []
    assert slowed_kernels(pairs({"ROPE": 130}, 1) + pairs({}, 4, seed=1)) == []


def test_noise_names_nothing():
    assert not any(slowed_kernels(pairs({}, 4, seed)) for seed in range(30))
