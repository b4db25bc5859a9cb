"""Steps are planted in made-up nights, and the fit must find those and no others."""

import itertools
import math
import random

import numpy as np
import pytest

from gpubench_ops.analysis.joint_fit import BELIEVED, Difference, Stretch, fit_steps
from gpubench_ops.analysis.noise import Noise
from gpubench_ops.analysis.scatter import Scatter
from gpubench_ops.analysis.selection import Selection

NIGHTS = 9


def stretch(seed, steps=(), *, pairs=1, machine=(), control=lambda night: 0, outliers=0.0, scatter=0.0):
    """`steps` and `machine` give a size by its night. Each night has so many pairs with its control."""
    rng, steps, machine = random.Random(seed), dict(steps), dict(machine)
    levels = [sum(s for at, s in steps.items() if at <= n) + rng.gauss(0, scatter) for n in range(NIGHTS)]

    def process(night):
        return levels[night] + rng.gauss(0, 0.01) + rng.uniform(0.1, 0.35) * (rng.random() < outliers)

    def machine_of(night):
        return sum(at <= night for at in machine)

    return Stretch(
        differences=tuple(
            Difference(control(n), n, machine_of(n), process(n) - process(control(n)))
            for n in range(1, NIGHTS)
            for _ in range(pairs)
        ),
        values=tuple(
            (n, process(n) + rng.gauss(0, 0.03) + sum(s for at, s in machine.items() if at <= n))
            for n in range(NIGHTS)
        ),
        builds=tuple((n, machine_of(n)) for n in range(1, NIGHTS)),
        upgrades=tuple(machine),
        untried=frozenset(machine),
        suspected=frozenset(),
        pair_noise=Noise(0.014, 6),
        night_noise=0.03,
        scatter=tuple(Scatter().weights),
    )


def believed(nights):
    return {step.onset: step.size for step in fit_steps(nights).steps if step.odds >= BELIEVED}


@pytest.mark.parametrize("seed", range(5))
def test_each_of_several_steps_is_found_with_its_size(seed):
    planted = {2: 0.11, 4: 0.22, 6: -0.11}
    assert believed(stretch(seed, planted, pairs=2)) == pytest.approx(planted, abs=0.035)


@pytest.mark.parametrize("seed", range(5))
def test_the_nights_after_a_step_bear_out_the_only_pair_that_crosses_it(seed):
    nights = stretch(seed, {4: 0.35}, control=lambda night: night - 1)
    assert believed(nights) == pytest.approx({4: 0.35}, abs=0.04)
    assert not believed(nights._replace(values=()))


def test_outliers_scatter_and_a_slower_machine_are_hardly_ever_steps_of_the_code():
    lives = (stretch(seed, machine={5: 0.3}, outliers=0.02, scatter=0.01) for seed in range(150))
    assert sum(map(bool, map(believed, lives))) <= 1


def test_a_commit_that_slows_another_series_needs_less_evidence():
    lives = [stretch(seed, {6: 0.05}) for seed in range(20)]
    alone = sum(6 in believed(one) for one in lives)
    assert sum(6 in believed(one._replace(suspected=frozenset({6}))) for one in lives) >= alone + 4


@pytest.mark.parametrize("seed", range(10))
def test_the_search_finds_what_trying_every_subset_finds(seed):
    rng = np.random.default_rng(seed)
    effects, noises = rng.normal(size=(12, 6)), np.array([np.eye(12) * 0.01, np.eye(12) * 0.09])
    measured = effects[:, [1, 4]] @ rng.normal(size=2) + rng.normal(size=12) * 0.1

    def score(chosen):
        own = noises + effects[:, chosen] @ effects[:, chosen].T
        each = [-(np.linalg.slogdet(one)[1] + measured @ np.linalg.solve(one, measured)) / 2 for one in own]
        return np.logaddexp.reduce(each) - 2 * len(chosen)

    subsets = (list(one) for count in range(7) for one in itertools.combinations(range(6), count))
    best, found = max(subsets, key=score), Selection(measured, effects, [-2] * 6, noises, np.zeros(2)).best()
    assert sorted(found.sizes) == best
    assert math.isclose(found.score, score(best), abs_tol=1e-6)


def test_two_slow_processes_on_a_new_machine_may_be_a_slow_mode():
    nights = stretch(0, {8: 1.9}, pairs=2, machine={8: 0}, control=lambda night: night - 1)
    nights = nights._replace(values=nights.values[:-1])
    assert not believed(nights)
    assert believed(nights._replace(untried=frozenset())).keys() == {8}
