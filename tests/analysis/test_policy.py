import numpy as np
import pytest

from gpubench_ops.analysis.history import judge_history
from gpubench_ops.analysis.policy import Pair, next_move


def watch(code, machine=None, *, sd=0.005, better="higher", **options):
    """Plays nights whose build and machine scale the value; gives each move that was not quiet."""
    rng, machine = np.random.default_rng(0), machine or [1] * len(code)
    judged = {"better": better, "min_change_pct": 1}
    values, pairs, moves, alerted = [], [], {}, -1

    def measure(build, night):
        return 100 * code[build] * machine[night] * (1 + sd * rng.normal())

    for night in range(len(code)):
        values.append(measure(night, night))
        history = judge_history(values, **judged)
        while True:
            move = next_move(values, history, pairs, alpha=1e-3, alerted_index=alerted, **judged, **options)
            if move.action != "measure":
                break
            pairs.append(Pair(move.good_index, night, measure(move.good_index, night), measure(night, night)))
        if move.action != "quiet":
            moves[night] = move
        if move.action.startswith("alert"):
            alerted = night
    return moves, pairs


def alerts(moves):
    return {night: move.action for night, move in moves.items() if move.action != "wait"}


@pytest.mark.parametrize("nights_before", [1, 2, 3, 5, 30])
def test_a_code_step_alerts_once_on_its_first_night(nights_before):
    moves, _ = watch([1] * nights_before + [0.9] * 30)
    assert alerts(moves) == {nights_before: "alert_code"}
    move = moves[nights_before]
    assert (move.first_index, move.good_index) == (nights_before, nights_before - 1)
    assert move.paired.low_pct < -10 < move.paired.high_pct


def test_exact_memory_costs_nothing_until_it_rises():
    moves, pairs = watch([1] * 10 + [1.03] * 10, sd=0, better="lower")
    assert (alerts(moves), len(pairs)) == ({10: "alert_code"}, 3)


def test_a_bad_night_costs_little_and_tells_nobody():
    moves, pairs = watch([1] * 30, [1] * 20 + [0.7] + [1] * 9)
    assert not moves
    assert 1 <= sum(pair.new_index >= 20 for pair in pairs) <= 4


def test_a_machine_step_waits_for_later_nights():
    moves, _ = watch([1] * 40, [1] * 20 + [0.9] * 20)
    assert alerts(moves) == {24: "alert_machine"}
    assert (moves[22].action, moves[24].first_index) == ("wait", 20)


def test_three_bad_nights_that_pass_tell_nobody():
    assert not alerts(watch([1] * 40, [1] * 20 + [0.9] * 3 + [1] * 17)[0])


def test_a_step_at_an_upgrade_alerts_the_same_night_with_the_right_cause():
    step = [1] * 20 + [0.9] * 10
    assert alerts(watch([1] * 30, step, upgrades={20})[0]) == {20: "alert_machine"}
    assert alerts(watch(step, upgrades={20})[0]) == {20: "alert_code"}


def test_a_code_step_after_a_bad_night_is_not_blamed_on_the_machine():
    moves, _ = watch([1] * 22 + [0.9] * 12, [1] * 20 + [0.9] * 2 + [1] * 12)
    assert list(alerts(moves).values()) == ["alert_code"]


def test_spent_gpu_time_goes_on_the_next_night():
    moves, pairs = watch([1] * 20 + [0.9] * 10, max_pairs=2)
    assert moves[20].action == "wait"
    assert list(alerts(moves).values()) == ["alert_code"]
    assert moves[max(moves)].paired.pairs == sum(pair.new_index >= 20 for pair in pairs) > 2


def test_a_second_step_alerts_again_and_a_partial_recovery_does_not():
    moves, _ = watch([1] * 15 + [0.9] * 15 + [0.7] * 15 + [0.8] * 15)
    assert alerts(moves) == {15: "alert_code", 30: "alert_code"}


@pytest.mark.parametrize(("bad", "good"), [(1, 1), (1, 5), (8, 1), (8, 3), (8, 10)])
def test_a_relapse_after_a_revert_alerts_again(bad, good):
    moves, _ = watch([1] * 20 + [0.9] * bad + [1] * good + [0.9] * 10)
    assert alerts(moves) == {20: "alert_code", 20 + bad + good: "alert_code"}


def test_creep_in_the_code_is_blamed_on_the_code():
    moves, _ = watch(np.linspace(1, 0.95, 120).tolist(), sd=0.01)
    assert set(alerts(moves).values()) == {"alert_code"}
