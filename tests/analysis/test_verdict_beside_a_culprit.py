"""What a series needs to say that a commit which is proven on others slows it too."""

import math
from dataclasses import replace

import pytest

from gpubench_ops.analysis.verdict import judge
from gpubench_ops.analysis.verdict.timeline import timeline_of
from gpubench_ops.records import TOKENS_PER_S
from tests.analysis.one_series import OneSeries


def pairs_to_prove(seed, factor, elsewhere_pct, most=30):
    series = OneSeries(seed, process=0.02)
    series.quiet(5)
    commit = series.push(factor)
    series.night(investigate=False)
    if elsewhere_pct:
        series.blame_elsewhere(commit, elsewhere_pct)
    for count in range(1, most + 1):
        series.pair_with_parent(commit, times=1)
        if timeline_of(series.evidence()).trials.of(series.commits[-2].build, commit).direction:
            return count
    return math.inf


def test_a_loss_like_the_one_elsewhere_takes_fewer_pairs_and_one_of_another_size_does_not():
    alone, like, unlike = ([pairs_to_prove(seed, 0.95, pct) for seed in range(12)] for pct in (0, -5, -40))
    assert sum(like) < 0.7 * sum(alone) and unlike == alone


def test_a_commit_that_spares_a_noisy_series_is_hardly_ever_proven_on_it():
    assert sum(pairs_to_prove(seed, 1, -4, most=12) < math.inf for seed in range(150)) <= 1


def test_a_series_does_not_vouch_for_itself_once_its_proof_is_excluded():
    series = OneSeries()
    series.quiet(5)
    commit = series.push(0.9)
    series.push()
    series.night()
    series.blame_elsewhere(commit)
    ends, evidence = (series.commits[-3].build, commit), series.evidence()
    first = next(pair for pair in evidence.pairs if (pair.old_build, pair.new_build) == ends)
    undone = replace(evidence, pairs=[pair for pair in evidence.pairs if pair is not first])
    shared = replace(undone, culprits={("regression", commit): [-10, -10]})
    assert [bool(timeline_of(one).trials.of(*ends).elsewhere) for one in (undone, shared)] == [False, True]


@pytest.mark.parametrize("is_its_case", [True, False])
def test_a_lone_pair_does_not_clear_a_commit_that_slows_the_same_case(is_its_case):
    series = OneSeries(process=0.005)
    series.quiet(8)
    commit, last = series.push(0.95), series.push()
    true, series.speeds[last] = series.speeds[last], 1000  # the control's process was as slow by chance
    series.night(most_pairs=1)
    series.speeds[last] = true
    series.blame_elsewhere(commit, -5)
    series.culprits_of_its_case = list(series.culprits) * is_its_case
    assert [found.culprit for found in series.investigate().findings] == [commit] * is_its_case


@pytest.mark.parametrize(("elsewhere_pct", "is_tried"), [([-5], False), ([-20], True), ([-20, 25], True)])
def test_a_commit_is_not_tried_where_its_loss_would_be_too_small_to_count(elsewhere_pct, is_tried):
    series = OneSeries(process=0.06)
    series.quiet(8)
    commit = series.push()
    series.push()
    series.night(most_pairs=0)
    series.blame_elsewhere(commit)
    series.culprits["regression", commit] = elsewhere_pct  # a time that is worse has risen
    coarse = replace(series.evidence(), metric=TOKENS_PER_S.replace(min_change_pct=5))
    assert any(request.new == commit for request in judge(coarse).requests) == is_tried


def shared_at(position, quiet_nights=2):
    series = OneSeries(process=0.003)
    series.push()
    series.quiet(quiet_nights)
    culprit = [series.push(0.96 if number == position else 1) for number in range(8)][position]
    series.blame_elsewhere(culprit, -5)
    series.culprits["regression", culprit] *= 2
    return series, culprit


def test_the_nights_own_two_builds_are_a_second_proof_of_a_commit_that_others_found():
    series, culprit = shared_at(3)
    assert [(found.culprit, found.verified) for found in series.night().findings] == [(culprit, True)]
    assert not series.evidence().reverts


def test_a_revert_still_clears_it_where_the_control_is_its_parent():
    series, culprit = shared_at(0, quiet_nights=1)
    series._costs[culprit] = 1
    assert culprit not in [found.culprit for found in series.night().findings if found.verified]
    assert any("less" in pair.old_build for pair in series.evidence().pairs)
