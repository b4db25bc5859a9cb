import random

import pytest

from gpubench_ops.errors import InputError
from gpubench_ops.experiments.backfill.findings import report_path
from gpubench_ops.experiments.backfill.in_pairs import compare_environments
from gpubench_ops.records import Purpose, Status
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.verdicts import read_verdict
from tests.fake_machine import HOST, stored_results


def compare(machine, old="radv", new="next", *, max_pairs=20, **behaviour):
    machine.add_models("unpinned")
    machine.add_environment("next")
    machine.set_driver("next", "Mesa 26", **behaviour)
    machine.write_config(gdn={"environments": ["radv"], "pinned": ["radv/qwen"]})
    return compare_environments(machine.config, HOST, open_warehouse(), old, new, max_pairs=max_pairs)


def test_pairs_are_interleaved_in_random_order_until_each_test_is_decided(machine):
    random.seed(0)
    verdict = compare(machine, pp=900)
    (comparison,) = verdict.comparisons
    assert [(c.model, c.outcome, round(c.change_pct)) for c in comparison.changes] == [
        ("qwen", "worse", -10),
        ("qwen", "same", 0),
    ]
    order = [result.job.environment.name for result in stored_results()]
    assert set(zip(order[::2], order[1::2], strict=True)) == {("radv", "next"), ("next", "radv")}
    assert len(order) < 40 and {result.job.purpose for result in stored_results()} == {Purpose.MANUAL}
    assert machine.events == ["before", "after"] and "Mesa 26" in report_path(verdict).read_text()
    with open_warehouse().reading() as session:
        assert read_verdict(session, verdict.id) == verdict


def test_a_test_that_fails_on_the_new_side_is_a_new_failure_and_is_not_run_again(machine):
    (comparison,) = compare(machine, max_pairs=2, fault="out_of_memory", fault_when="tg4").comparisons
    assert [(failure.test[:3], failure.status) for failure in comparison.new_failures] == [
        ("tg4", Status.OUT_OF_MEMORY)
    ]
    assert comparison.tally == "1 newly failing, 1 same" and stored_results()[-1].status is Status.OK


def test_too_few_pairs_decide_nothing(machine):
    assert compare(machine, max_pairs=1, pp=500).comparisons[0].tally == "2 undecided"


@pytest.mark.parametrize(("new", "message"), [("nxt", "did you mean 'next'"), ("radv", "two different")])
def test_a_bad_choice_is_refused_before_the_host_is_taken(machine, new, message):
    with pytest.raises(InputError, match=message):
        compare(machine, new=new)
    assert machine.events == []
