"""Which series leads a search, and which join its proof. The fake llama.cpp only lets a commit set its speed."""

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
