"""Generation's tests as one row, on made-up pairs. The tests that share a server share its luck."""

from collections import Counter
from statistics import median
from types import SimpleNamespace

import numpy as np
import pytest

from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.experiments.comparing import deciding_for
from gpubench_ops.experiments.deciding import Effort
from gpubench_ops.experiments.loop import Experiment, turn_groups
from gpubench_ops.records import TOKENS_PER_S
from gpubench_ops.records.change import Observation
from tests import made

GENERATION = [
    TOKENS_PER_S.at("tg128"),
    TOKENS_PER_S.at("tg32 @ d8192"),
    TOKENS_PER_S.at("tg32 @ d8192", type_k="q8_0"),
]
PROMPTS = [TOKENS_PER_S.at(f"pp{size}") for size in (512, 1024, 2048)]
POOL = TOKENS_PER_S.at("all generation")


class Machine:
    """Its noises are those of one pair, in percent, and near an H100's whose host is busy."""

    config = SimpleNamespace(alerts=AlertSettings())

    def __init__(self, seed, changes_pct, generation=4, prompts=0.8, servers=2):
        self.random, self.runs = np.random.default_rng(seed), Counter()
        self.changes = dict(zip(GENERATION, changes_pct, strict=True))
        self.noises = dict.fromkeys(GENERATION, generation) | dict.fromkeys(PROMPTS, prompts)
        self.servers = servers

    def pair(self, point, luck_pct):
        self.runs[point] += 1
        return Observation(100), Observation((100 + self.changes.get(point, 0)) * np.exp(luck_pct / 100))

    def run(self, experiment, rule):
        experiment.turns.fitting.update(experiment.new.points)
        while points := rule(experiment):
            groups = turn_groups(experiment, points)
            for point in (point for point in points if not any(point in group for group in groups)):
                experiment.pairs[point].append(self.pair(point, self.random.normal(0, self.noises[point])))
            for group in groups:
                luck = self.random.normal(0, self.servers)
                for point in group:
                    experiment.turns.pairs[point].append(self.pair(point, luck))
            experiment.pairs_run += 1


def compared(machine, *, pooled=True, **effort):
    job = made.job(points=[*PROMPTS, *GENERATION])
    deciding = deciding_for(machine, [experiment := Experiment(job, job)], Effort(**effort))
    deciding.alpha_together *= pooled
    return deciding.rows(experiment), deciding.notes


def fails(rows):
    return any(row.gate == "fail" for row in rows.values())


def test_three_percent_in_generation_fails_the_gate_in_far_fewer_pairs():
    def cost(pooled):
        machines = [Machine(seed, [-3] * 3) for seed in range(40)]
        answers = [compared(machine, pooled=pooled)[0] for machine in machines]
        assert sum(map(fails, answers)) >= 38
        assert not any(rows[point].is_worse for rows in answers for point in PROMPTS)
        return median(machine.runs.total() for machine in machines)

    assert cost(pooled=True) < 0.7 * cost(pooled=False)


def test_the_pools_row_names_its_tests_and_holds_the_true_loss():
    answers = [compared(Machine(seed, [-3] * 3)) for seed in range(40)]
    pools = [(rows[POOL], notes) for rows, notes in answers if POOL in rows]
    assert len(pools) >= 30 and {(pool.outcome, pool.gate) for pool, _ in pools} == {("worse", "fail")}
    assert sum(pool.low_pct < -3 < pool.high_pct for pool, _ in pools) >= len(pools) - 2
    for pool, notes in pools:
        assert set(pool.together) <= {point.label for point in GENERATION} and pool.together[1:]
        assert f"The row 'all generation' pools these tests: {', '.join(pool.together)}." in notes


@pytest.mark.slow
def test_equal_builds_keep_their_chance_of_any_false_outcome():
    answers = [compared(Machine(seed, [0] * 3))[0] for seed in range(200)]
    assert sum(any(row.outcome in ("worse", "better") for row in rows.values()) for rows in answers) <= 10
    assert sum(all(row.gate in ("pass", None) for row in rows.values()) for rows in answers) >= 190


def test_one_tests_loss_is_not_laid_to_all():
    for seed in range(20):
        rows, _ = compared(Machine(seed, [0, 0, -20]))
        assert [point for point, row in rows.items() if row.is_worse] == GENERATION[2:]


def test_a_quiet_machine_proves_each_test_and_needs_no_pool():
    for seed in range(20):
        rows, notes = compared(Machine(seed, [-3] * 3, generation=0.1))
        assert [point for point, row in rows.items() if row.is_worse] == GENERATION
        assert "pools" not in " ".join(notes)


def test_a_loss_within_a_stated_tolerance_passes_and_one_beyond_it_fails():
    for seed in range(10):
        within, beyond = (compared(Machine(seed, [loss] * 3), tolerance_pct=8)[0] for loss in (-3, -14))
        assert {row.gate for row in within.values()} <= {"pass", None} and fails(beyond)


def test_a_prompt_that_joined_the_turns_goes_on_with_them_once_generation_is_done():
    job = made.job(points=[PROMPTS[0], GENERATION[0]])
    experiment, machine = Experiment(job, job), Machine(0, [0] * 3)
    for point in job.points:
        experiment.pairs[point] += [machine.pair(point, 0)]
    experiment.turns.pairs[GENERATION[0]] += [machine.pair(GENERATION[0], 0) for _ in range(4)]
    experiment.turns.pairs[PROMPTS[0]] += [machine.pair(PROMPTS[0], luck) for luck in (-3, 3, -3, 3)]
    row = deciding_for(machine, [experiment], Effort()).rows(experiment)[PROMPTS[0]]
    assert (row.method, row.gate, len(experiment.pairs[PROMPTS[0]])) == ("turns", "pass", 1)
