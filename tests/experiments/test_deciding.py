"""The stop rule's error rates, on made-up pairs. A server's speed is its own for its whole life."""

from types import SimpleNamespace

import numpy as np
import pytest

from gpubench_ops.analysis.agreement import are_noisy, turns_agree
from gpubench_ops.config.alert_settings import AlertSettings
from gpubench_ops.experiments.deciding import Deciding, Effort
from gpubench_ops.experiments.loop import Experiment
from gpubench_ops.records import LOAD_S, PEAK_VRAM_MIB, TOKENS_PER_S
from gpubench_ops.records.change import Observation
from tests import made

GENERATION = TOKENS_PER_S.at("tg128")
ROWS = 20


class Machine:
    """Each method has a change and a noise of one pair, in percent. Without `turns`, there is no server."""

    config = SimpleNamespace(alerts=AlertSettings())

    def __init__(self, seed, processes, turns=None):
        self.random, self.processes, self.turns = np.random.default_rng(seed), processes, turns

    def pair(self, change_pct, noise_pct):
        return Observation(100), Observation((100 + change_pct) * self.random.lognormal(0, noise_pct / 100))

    def run(self, experiment, rule):
        while points := rule(experiment):
            experiment.turns.fitting.update(experiment.turns.wanted if self.turns else [])
            for point in points:
                if experiment.takes_turns(point):
                    experiment.turns.pairs[point].append(self.pair(*self.turns))
                else:
                    experiment.pairs[point].append(self.pair(*self.processes))
            experiment.pairs_run += 1


def row_of(machine, point=GENERATION, deciding=None, **effort):
    deciding, job = deciding or Deciding(machine, 0.05 / ROWS, Effort(**effort)), made.job(points=[point])
    deciding.experimenter = machine
    return deciding.rows(Experiment(job, job))[point]


@pytest.mark.parametrize("restart_noise", [0.6, 2.3])
def test_equal_builds_pass_and_are_never_called_different(restart_noise):
    rows = [row_of(Machine(seed, (0, 4), (0, restart_noise))) for seed in range(100)]
    assert sum(row.gate == "pass" for row in rows) >= 99
    assert sum(row.outcome in ("worse", "better") for row in rows) <= 1
    rows = [row for row in rows if row.low_pct is not None]
    assert sum(not row.low_pct <= 0 <= row.high_pct for row in rows) <= 2
    assert sum(row.method == "turns" and row.high_pct - row.low_pct < 4.1 for row in rows) >= 90


def test_three_percent_is_found_and_never_called_the_same():
    rows = [row_of(Machine(seed, (-3, 4), (-3, 1.5))) for seed in range(100)]
    assert sum(row.outcome == "worse" for row in rows) >= 90
    assert sum(row.low_pct <= -3 <= row.high_pct for row in rows) >= 93
    assert all(row.outcome != "same" for row in rows)


def test_quiet_processes_answer_by_themselves_though_a_server_could_take_turns():
    rows = [row_of(Machine(seed, (-3, 0.2), (-3, 2))) for seed in range(30)]
    assert {(row.method, row.outcome) for row in rows} == {("processes", "worse")}
    assert np.median([row.pairs for row in rows]) == 4


def test_many_pairs_of_processes_are_not_given_up_for_turns():
    pairs = [(Observation(100), Observation(new)) for new in (102.5, 97.5) * 5]
    assert are_noisy([pairs[:2]]) and not are_noisy([pairs])


def test_once_the_gate_has_failed_a_doubtful_loss_gets_few_pairs():
    deciding = Deciding(None, 0.05 / ROWS, Effort())
    assert row_of(Machine(0, (-20, 1)), deciding=deciding).gate == "fail"
    rows = [row_of(Machine(seed, (-3, 3)), deciding=deciding) for seed in range(20)]
    assert max(row.pairs for row in rows) == 8
    noise = [row_of(Machine(seed, (0, 5)), deciding=deciding) for seed in range(20)]
    assert np.mean([row.pairs for row in noise]) < 3.5
    assert deciding.notes == ["Cut short, since the gate had failed: tg128 tokens_per_s."]


def test_a_loss_at_the_tolerance_seldom_passes():
    rows = [row_of(Machine(seed, (-5, 4), (-5, 2.3)), tolerance_pct=5, max_pairs=10) for seed in range(100)]
    assert sum(row.max_loss_pct < 5 for row in rows) <= 5


@pytest.mark.parametrize(("processes", "turns", "gate"), [(-8, 0, "fail"), (0, -8, "pass")])
def test_where_the_methods_disagree_processes_answer(processes, turns, gate, monkeypatch):
    monkeypatch.setattr("gpubench_ops.experiments.next_pair.are_noisy", any)
    rows = [row_of(Machine(seed, (processes, 1), (turns, 1))) for seed in range(30)]
    assert sum((row.method, row.gate) == ("processes", gate) for row in rows) >= 29


def test_processes_that_are_far_off_by_their_own_noise_do_not_overrule_turns():
    def pairs(*changes_pct):
        return [(Observation(100), Observation(100 + change)) for change in changes_pct]

    turns = pairs(0.2, -1, 0.5)
    assert turns_agree(pairs(-1.7, -10.1, -21.6), turns)  # an H200's, with a busy host
    assert not turns_agree(pairs(-11, -10.1, -12), turns)


def test_a_load_time_stops_at_its_own_tolerance_but_a_real_loss_is_followed_up():
    equal, slower = (
        [row_of(Machine(seed, (change, 5)), LOAD_S.at("cold")) for seed in range(30)] for change in (0, 20)
    )
    assert all(row.gate == "pass" for row in equal) and np.median([row.pairs for row in equal]) <= 6
    assert all(row.gate == "fail" for row in slower)


def test_a_large_change_is_not_measured_to_the_last_point():
    rows = [row_of(Machine(seed, (800, 2)), LOAD_S.at("cold")) for seed in range(20)]
    assert all(row.gate == "fail" and row.pairs <= 8 and row.low_pct < 800 < row.high_pct for row in rows)
    assert row_of(Machine(0, (800, 2)), LOAD_S.at("cold"), precision_pct=10).pairs > 10


def test_memory_that_repeats_takes_one_pair_and_memory_that_moved_takes_more():
    same, more = (row_of(Machine(0, (change, 0)), PEAK_VRAM_MIB.at("pp2048")) for change in (0, 3))
    assert (same.outcome, same.pairs, more.outcome) == ("same", 1, "worse") and more.pairs > 1


def test_once_the_gate_has_failed_a_row_that_shows_nothing_is_cut_short():
    deciding = Deciding(None, 0.05 / ROWS, Effort())
    assert row_of(Machine(0, (-20, 1)), deciding=deciding).gate == "fail"
    assert row_of(Machine(1, (0, 3)), LOAD_S.at("cold"), deciding).pairs == 2
    assert deciding.notes == ["Cut short, since the gate had failed: cold load_s."]
    assert row_of(Machine(1, (10, 1)), TOKENS_PER_S.at("pp512"), deciding).outcome == "better"


def test_a_precision_that_is_out_of_reach_is_given_up_once_the_gate_is_ruled():
    deciding = Deciding(None, 0.05 / ROWS, Effort(precision_pct=0.05))
    row = row_of(Machine(0, (0, 1)), deciding=deciding)
    assert (row.gate, row.pairs) == ("pass", 8) and "Not known within 0.05 points" in deciding.notes[0]
