"""Which series leads a search, and which join its proof. The fake llama.cpp only lets a commit set its speed."""

import pytest

from gpubench_ops.records import Purpose
from tests.experiments.test_investigation import lab  # noqa: F401
from tests.fake_machine import stored_results


def test_one_series_searches_and_the_other_joins_only_its_proof(lab):  # noqa: F811
    lab.good_nights(2)
    commits = [lab.commit(f"Change {n}", **({"pp": 800, "tg": 45} if n >= 2 else {})) for n in range(8)]
    (alert,) = lab.night().alerts
    assert alert.bisection.culprit.commit == commits[2]
    assert [(one.test, one.verified) for one in alert.series] == [("pp512", True), ("tg128", True)]
    searched = [one for one in stored_results() if one.job.purpose is Purpose.BISECTION]
    proof = [
        one for one in searched if one.job.position.build == commits[2] and one.job.position.side == "new"
    ]
    assert len(proof) <= 4 and {len(one.job.points) for one in proof[-3:]} == {2}


def searches(*tests):
    """Returns the new sides' builds of the search's pairs that ran any of these tests."""
    jobs = (one.job for one in stored_results() if one.job.purpose is Purpose.BISECTION and one.job.position)
    own = (job for job in jobs if job.position.side == "new" and {p.test for p in job.points} & {*tests})
    return {job.position.build for job in own}


def test_only_the_series_that_searched_pairs_the_rest_of_the_range(lab):  # noqa: F811
    lab.good_nights(2)
    commits = [lab.commit(f"Change {n}", **({"pp": 800, "tg": 45} if n >= 4 else {})) for n in range(8)]
    (alert,) = lab.night().alerts
    assert [one.verified for one in alert.series] == [True, True]
    assert searches("tg128") == {commits[4]}
    assert searches("pp512") >= {commits[3], commits[4], commits[7]}


@pytest.mark.parametrize("second", [1, 6])
def test_a_series_that_lost_more_than_the_shared_commit_cost_finds_its_own(lab, second):  # noqa: F811
    lab.good_nights(2)
    speeds = [
        {"pp": 700 if n >= 4 else 1000, "tg": 50 * 0.9 ** (n >= 4) * 0.92 ** (n >= second)} for n in range(8)
    ]
    commits = [lab.commit(f"Change {n}", **own) for n, own in enumerate(speeds)]
    named = {a.bisection.culprit.commit: sorted(one.test for one in a.series) for a in lab.night().alerts}
    assert named == {commits[4]: ["pp512", "tg128"], commits[second]: ["tg128"]}
