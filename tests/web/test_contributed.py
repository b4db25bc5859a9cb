from gpubench_ops.experiments.bundling import bundle_of_run
from gpubench_ops.warehouse.bundles import store_bundle
from gpubench_ops.warehouse.results import StoredResult
from tests import made
from tests.alerts.histories import add, noisy


def test_a_contributor_is_listed_and_compared_with_our_host(warehouse, read):
    assert "None yet" in read("contributed")
    add(warehouse, noisy(100, 12, spread=0))
    theirs = made.result(made.job(), [60], fingerprint={"gpu_name": "NVIDIA L4"})
    with warehouse.writing() as session:
        store_bundle(session, "bo", bundle_of_run([StoredResult(theirs, {})]))
    assert "NVIDIA L4 vulkan bo" in read("contributed")
    compared = read("contributed", host="box", name="bo")
    assert "bo (contributed) against box" in compared and "\N{MINUS SIGN}40.0%" in compared
    assert "no stored result has the host" in read("contributed", host="results.csv", name="bo")
