"""Backfills and their verdicts on a made-up machine, without Airflow."""

import json
from datetime import timedelta

import pytest
from sqlalchemy import select

from gpubench_ops.cli.main import main
from gpubench_ops.errors import InputError
from gpubench_ops.experiments.backfill import planning as backfilling
from gpubench_ops.experiments.backfill.closing import close_backfill, open_date
from gpubench_ops.experiments.backfill.planning import GaveWay, plan_backfill, run_backfill_job
from gpubench_ops.experiments.choice import Choice
from gpubench_ops.night.host_session import host_taken
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import Purpose, Status, utc_now
from gpubench_ops.records.versions import names_version
from gpubench_ops.reports.driver_verdict import driver_verdict_markdown
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.history import read_histories
from gpubench_ops.warehouse.stored_comparisons import read_comparisons
from gpubench_ops.warehouse.tables.alerts import Message
from tests import made
from tests.fake_machine import HOST, at_one, stored_results


def plan_date(machine, number, **choice):
    as_of = at_one(made.night(number))
    return plan_backfill(machine.config, HOST, open_warehouse(), as_of=as_of, choice=Choice(**choice))


def backfill(machine, numbers, **choice):
    warehouse = open_warehouse()
    for number in numbers:
        planned = plan_date(machine, number, **choice)
        open_date(warehouse, f"run {number}", planned.date)
        for job in planned.plan.jobs:
            run_backfill_job(machine.config, warehouse, job)
    load_spool(warehouse)
    return close_backfill(machine.config, warehouse)


def outcomes(verdict):
    rows = (row for row in verdict.series if row.has_values)
    return {row.test.split()[0]: (row.outcome, round(row.change_pct), row.pairs) for row in rows}


def building(machine, days, *, ran=(), **config):
    """`radv` builds from a history with a commit just before each of these nights."""
    machine.add_environment("radv", builds=True)
    machine.write_config(**config)
    commits = [machine.commit(at_one(made.night(day)) - timedelta(hours=1)) for day in days]
    for number in ran:
        machine.run_night(made.night(number))
    return commits


def histories():
    with open_warehouse().reading() as session:
        return read_histories(session, range(1, 10))


def test_two_drivers_in_turn_each_get_one_verdict_and_nothing_old_changes(machine, warehouse):
    commits = building(machine, [0, 1, 2], ran=[1, 2], alerts={"min_change_pct": {"default": 4}})
    old_results, old_histories = stored_results(), histories()
    machine.set_driver("radv", "Mesa 25.2", pp=800)
    first = backfill(machine, [0, 1, 2])
    (part,) = first.parts
    assert part.changed == {"driver": ("Mesa 25.1", "Mesa 25.2")}
    assert outcomes(first) == {"pp8": ("worse", -20, 2), "tg4": ("same", 0, 2)}
    assert part.no_partner == {made.night(0): ("gdn / qwen",)}
    assert [result.fingerprint.build for result in stored_results()[2:]] == commits

    calls = len(machine.calls)
    assert backfill(machine, [0, 1, 2]).id == first.id and len(machine.calls) == calls
    assert close_backfill(machine.config, warehouse) is None

    machine.set_driver("radv", "Mesa 25.3", pp=1000, fault="out_of_memory", fault_when="tg4")
    second = backfill(machine, [0, 1, 2])
    assert (second.old, outcomes(second)) == ("Mesa 25.2", {"pp8": ("better", 25, 3)})
    failures = [row.new_basis for row in second.series if row.outcome == "newly failing"]
    assert [(one.failure, one.builds) for one in failures] == [(Status.OUT_OF_MEMORY, tuple(commits))]
    assert stored_results()[:2] == old_results and histories() == old_histories
    with warehouse.reading() as session:
        assert read_comparisons(session)[1] == first
        assert [message.severity for message in session.scalars(select(Message))] == ["info", "info"]


def test_a_new_toolbox_is_judged_against_its_baseline_and_takes_over_its_pins(machine):
    machine.add_models("unpinned")
    building(machine, [0], ran=[0], gdn={"pinned": ["radv/qwen"]})
    machine.add_environment("next", "Mesa 26", builds=True, baseline="radv")
    machine.set_driver("next", "Mesa 26", tg=60)
    machine.write_config(gdn={"pinned": ["radv/qwen"]})
    assert [job.label for job in plan_date(machine, 0).plan.jobs] == ["gdn / next / qwen"]
    assert len(plan_date(machine, 0, models=["*"]).plan.jobs) == 2
    assert plan_date(machine, 0, environments=["radv"]).plan.jobs == ()
    verdict = backfill(machine, [0])
    assert "next (Mesa 26) against radv (Mesa 25.1) on box: 1 better, 1 undecided" in verdict.title
    assert verdict.notes == ()


def test_a_date_takes_the_commit_that_its_night_built(machine):
    (built,) = building(machine, [0], ran=[0])
    machine.commit(at_one(made.night(0)) - timedelta(minutes=5))  # dated before the night, but pushed after
    machine.set_driver("radv", "Mesa 25.2")
    assert [job.revision.commit for job in plan_date(machine, 0).plan.jobs] == [built]


def test_an_environment_with_only_its_own_llama_is_measured_once_and_says_so(machine):
    machine.run_night(made.night(0))
    machine.set_driver("radv", "Mesa 25.2", pp=500)
    verdict = backfill(machine, [0, 1, 2])
    assert len(stored_results()) == 2 and outcomes(verdict)["pp8"] == ("worse", -50, 1)
    markdown = driver_verdict_markdown(verdict)
    assert "radv can only run its own llama.cpp, so it is measured once" in markdown
    assert "every nightly case that runs a build is used" in markdown and "different builds" not in markdown


def test_a_toolbox_whose_own_llama_differs_too_says_that_it_may_be_the_cause(machine):
    machine.run_night(made.night(0))
    machine.set_driver("radv", "Mesa 25.2", pp=500, build="9999999")
    verdict = backfill(machine, [0])
    assert (
        verdict.parts[0].changed["build"] == ("0123abc", "9999999") and "different builds" in verdict.notes[0]
    )


def test_a_job_that_another_date_has_measured_meanwhile_is_not_run(machine):
    (one,), (other,) = (plan_date(machine, number).plan.jobs for number in (0, 1))
    assert run_backfill_job(machine.config, open_warehouse(), one)[0].status is Status.OK
    calls = len(machine.calls)
    (result,) = run_backfill_job(machine.config, open_warehouse(), other)  # the first is still in the spool
    assert (result.status, len(machine.calls)) == (Status.DEFERRED, calls)


def test_a_backfill_gives_way_to_the_night_and_then_resumes(machine):
    (job,) = plan_date(machine, 0).plan.jobs
    with host_taken(machine.config, HOST, Purpose.NIGHTLY, spool_folder()):
        with pytest.raises(GaveWay):
            run_backfill_job(machine.config, open_warehouse(), job)
        assert machine.calls == []
    results = run_backfill_job(machine.config, open_warehouse(), job)
    assert results[0].status is Status.OK


def test_only_the_points_that_lack_are_measured_again(machine):
    (job,) = plan_date(machine, 0).plan.jobs
    fingerprint = backfilling.Surveys().of(job)
    made.store(open_warehouse(), [made.result(job, [1, 900, Status.CANCELLED], fingerprint=fingerprint)])
    assert [point.test for point in plan_date(machine, 0).plan.jobs[0].points] == ["tg4"]


def test_a_toolbox_that_does_not_start_is_named_in_the_verdict(machine):
    machine.add_environment("next", kind="prefix", prefix="false", baseline="radv")
    machine.write_config()
    verdict = backfill(machine, [0])
    assert (
        verdict.parts == () and "gdn / next / qwen: the environment does not start" in verdict.gate.reasons[0]
    )


def test_an_environment_with_no_old_result_is_unjudged_unless_its_nights_ran_on_thnames_version(machine):
    machine.add_environment("rocm", "ROCm 7.1")
    machine.write_config()
    machine.run_night(made.night(0))
    machine.set_driver("radv", "Mesa 25.2", pp=1200, tg=70)
    assert backfill(machine, [0]).gate.result == "pass"
    machine.add_environment("new", "ROCm 8")
    machine.write_config()
    verdict = backfill(machine, [0])
    assert verdict.gate.result == "undecided" and [line.split()[0] for line in verdict.gate.reasons] == [
        "new"
    ]


def test_a_typed_driver_narrows_and_one_that_disagrees_stops(machine):
    machine.add_environment("rocm", "ROCm 7.1")
    machine.write_config()
    assert [job.environment.name for job in plan_date(machine, 0, driver="25.1").plan.jobs] == ["radv"]
    with pytest.raises(
        InputError, match=r"typed as '25\.2', but on box radv has Mesa 25\.1; rocm has ROCm 7\.1"
    ):
        plan_date(machine, 0, driver="25.2")


@pytest.mark.parametrize(
    ("typed", "agrees"),
    [("595", True), ("595.1", True), ("mesa  25.1", True), ("59", False), ("1.04", False), (".*", False)],
)
def test_a_typed_driver_is_a_whole_version_or_its_start(typed, agrees):
    assert names_version(typed, "Mesa 25.1, 595.1.04") == agrees


@pytest.mark.parametrize(
    "choice", [{"environments": ["rdav"]}, {"models": ["qwn"]}, {"suites": ["gnd"]}, {"hosts": ["bix"]}]
)
def test_a_misspelt_parameter_gets_the_near_miss(machine, choice):
    with pytest.raises(InputError, match="did you mean"):
        plan_date(machine, 0, **choice)


def test_a_baseline_gives_old_partners_to_nights_that_never_ran(machine, capsys):
    today = (utc_now().date() - made.night(0)).days
    building(machine, [today - 2, today - 1], schedule="0 0 * * *")
    assert main(["baseline", "--nights", "3"]) == 0 and "2 jobs to run" in capsys.readouterr().out
    assert [len(result.measurements[-1].samples) for result in stored_results()] == [3, 3]
    assert main(["baseline"]) == 0 and len(stored_results()) == 2 and machine.events == ["before", "after"]
    assert not any(histories().values())
    machine.set_driver("radv", "Mesa 25.2", pp=800)
    assert outcomes(backfill(machine, [today - 2, today - 1]))["pp8"] == ("worse", -20, 2)


def test_a_backfill_pages_nobody(machine, capsys):
    today = (utc_now().date() - made.night(0)).days
    building(machine, range(today - 3, today), ran=[today - 1])
    machine.set_driver("radv", "Mesa 25.2", pp=100, fault="out_of_memory", fault_when="tg4")
    assert backfill(machine, range(today - 3, today)).gate.result == "fail"
    assert main(["check", "--json"]) == 0 and json.loads(capsys.readouterr().out)["alerts"] == []
