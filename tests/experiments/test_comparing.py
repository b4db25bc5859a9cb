import pytest

from gpubench_ops.errors import InputError
from gpubench_ops.experiments import loop
from gpubench_ops.experiments.comparing import compare_environments
from gpubench_ops.experiments.driver_verdicts import report_path
from gpubench_ops.filelock import try_lock
from gpubench_ops.host.locks import lock_folder
from gpubench_ops.records import Purpose, Status
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.stored_comparisons import read_comparison
from tests import made
from tests.fake_machine import HOST, SMALL_GDN, stored_results


def compare(machine, old="radv", new="next", *, max_pairs=20, suites=("gdn",), also=None, **behaviour):
    machine.add_models("unpinned")
    machine.add_environment("next")
    machine.set_driver("next", "Mesa 26", **behaviour)
    gdn = SMALL_GDN | {"environments": ["radv"], "pinned": ["radv/qwen"]}
    machine.write_config(suites={"gdn": gdn, **(also or {})})
    return compare_environments(
        machine.config, HOST, open_warehouse(), old, new, suites=suites, max_pairs=max_pairs
    )


def test_pairs_are_adjacent_and_balanced_until_each_test_is_decided(machine):
    verdict = compare(machine, pp=900)
    assert verdict.title == "next (Mesa 26) against radv (Mesa 25.1) on box: 1 worse, 1 same"
    assert [(c.model, c.outcome, round(c.change_pct)) for c in verdict.series] == [
        ("qwen", "worse", -10),
        ("qwen", "same", 0),
    ]
    order = [result.job.environment.name for result in stored_results()]
    assert {tuple(order[:2]), tuple(order[2:4])} == {("radv", "next"), ("next", "radv")}
    positions = [result.job.position for result in stored_results()]
    assert [one.pair for one in positions] == [number // 2 for number in range(len(order))]
    assert [one.side for one in positions] == [{"radv": "old", "next": "new"}[name] for name in order]
    assert len({one.experiment for one in positions}) == 1
    assert len(order) < 40 and {result.job.purpose for result in stored_results()} == {Purpose.MANUAL}
    assert machine.events == ["before", "after"] and "Mesa 26" in report_path(verdict).read_text()
    with open_warehouse().reading() as session:
        assert read_comparison(session, verdict.id) == verdict


def test_a_test_that_fails_on_the_new_side_is_a_new_failure_after_three_tries(machine):
    verdict = compare(machine, fault="out_of_memory", fault_when="tg4")
    assert (verdict.series[0].test[:3], verdict.series[0].new_basis.failure) == ("tg4", Status.OUT_OF_MEMORY)
    assert verdict.tally == "1 newly failing, 1 same" and len(stored_results()) == 6


def test_too_few_pairs_decide_nothing(machine):
    verdict = compare(machine, max_pairs=1, pp=500)
    assert (verdict.tally, len(verdict.gate.reasons)) == ("2 undecided", 2)


@pytest.mark.parametrize(("new", "message"), [("nxt", "did you mean 'next'"), ("radv", "two different")])
def test_a_bad_choice_is_refused_before_the_host_is_taken(machine, new, message):
    with pytest.raises(InputError, match=message):
        compare(machine, new=new)
    assert machine.events == []


def test_one_crash_is_no_new_failure_but_stays_on_show(machine):
    verdict = compare(machine, fault="crash", fault_when="tg4", fault_calls="5,6")
    assert (verdict.tally, verdict.gate.result) == ("2 same", "undecided")
    assert "new runs failed" in verdict.gate.reasons[0]
    assert "0 old and 1 new runs failed" in report_path(verdict).read_text()


def test_a_failure_in_the_only_pair_is_never_green(machine):
    assert compare(machine, max_pairs=1, fault="crash", fault_when="tg4").gate.result == "fail"


def test_no_other_job_gets_the_locks_between_an_experiments_processes(machine, monkeypatch):
    run_job, free = loop.run_job, []

    def then_try_the_lock(*arguments, **options):
        results = run_job(*arguments, **options)
        with try_lock(lock_folder() / "host.lock") as taken:
            free.append(taken)
        return results

    monkeypatch.setattr(loop, "run_job", then_try_the_lock)
    compare(machine, max_pairs=2)
    assert free == [False] * 4
    with try_lock(lock_folder() / "host.lock") as taken:
        assert taken


def test_a_check_that_the_config_lacks_is_not_run_and_the_verdict_says_so(machine):
    verdict = compare(machine, suites=(), max_pairs=1)
    assert not stored_results("output") and not stored_results("server")
    assert "The output was not checked: add `output` to the config's suites." in verdict.notes


def test_unless_suites_are_named_the_new_side_is_held_to_the_old_ones_output(machine):
    verdict = compare(machine, suites=(), also={"output": {}}, max_pairs=2, wrong="all")
    failures = {row.new_basis.failure for row in verdict.series if row.outcome == "newly failing"}
    assert failures == {Status.WRONG_OUTPUT}


def test_a_pinned_model_that_is_lost_leaves_the_verdict_open(machine):
    machine.add_models("lost")
    machine.add_environment("next")
    config = machine.write_config(gdn={"pinned": ["qwen", "lost"]})
    machine.run_night(made.night(0))
    (machine.folder / "models/lost.gguf").unlink()
    verdict = compare_environments(config, HOST, open_warehouse(), "radv", "next", max_pairs=1)
    assert "lost is pinned, but its file cannot be read" in verdict.gate.reasons
