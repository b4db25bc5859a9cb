import random

import pytest

from gpubench_ops.analysis.partition import likely_steps


def steps_of(values, upgrades, start=0):
    return list(likely_steps(values, range(start, len(values)), upgrades, noise=1))


@pytest.mark.parametrize("seed", range(50))
def test_clear_steps_are_found_among_harmless_upgrades(seed):
    rng, values, upgrades, planted, level, gain = random.Random(seed), [0.0], [], [], 0, 0
    for _ in range(rng.randint(1, 6)):
        upgrades.append(first := len(values))
        if step := rng.choice([0, 0, 12, -12]):
            planted.append((first, gain))
        level, gain = level + step, first if step < 0 else gain
        values += [level + rng.uniform(-1, 1) for _ in range(rng.randint(1, 4))]
    assert steps_of(values, upgrades) == planted


def test_one_slow_night_among_a_drivers_own_is_no_step():
    assert steps_of([0, 1, -1, 0, 30, 0, 1, 0, -1], [3, 6]) == []


def test_a_spoilt_night_does_not_draw_a_later_drivers_step_to_its_own():
    assert steps_of([0, 1, -1, 0, 9, 0, 3, 3, 3, 3, 3, 3], [4, 6]) == [(6, 0)]


def test_earlier_points_are_left_out():
    assert steps_of([50, 50, 0, 1, 0, 10, 11], [3, 5], start=2) == [(5, 0)]
