"""A backfill's job that runs a second time, as when somebody fixes the machine and clears its task."""

from functools import partial

import pytest
from sqlalchemy import select

from gpubench_ops.experiments.backfill.closing import (
    close_backfill,
    driver_verdict_of,
    open_date,
    revise_date,
)
from gpubench_ops.experiments.backfill.planning import run_backfill_job
from gpubench_ops.night.saved_plans import as_configured_now
from gpubench_ops.night.spool import load_spool
from gpubench_ops.records import Status
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.tables.alerts import Message
from tests import made
from tests.experiments.backfill.test_backfill import backfill, building, outcomes, plan_date
from tests.fake_machine import at_one, stored_results


def run(machine, jobs, *, again):
    warehouse = open_warehouse()
    revise = partial(revise_date, warehouse, "run")
    for job in jobs:
        job = as_configured_now(machine.config, job, at_one(job.night)) if again else job
        run_backfill_job(machine.config, warehouse, job, again=again, on_survey=revise)
    load_spool(warehouse)
    return close_backfill(machine.config, warehouse)


def planned(machine):
    backfill = plan_date(machine, 0)
    open_date(open_warehouse(), "run", backfill.date)
    return backfill.plan.jobs


def drivers(verdict):
    return [part.changed["driver"] for part in verdict.parts]


def test_an_environment_that_is_fixed_is_judged_and_its_error_is_gone(machine):
    machine.run_night(made.night(0))
    machine.add_environment("next", kind="prefix", prefix="false", baseline="radv")
    machine.write_config()
    jobs = planned(machine)
    broken = run(machine, jobs, again=False)
    assert "does not start" in broken.gate.reasons[0] and broken.gate.result == "undecided"
    machine.add_environment("next", baseline="radv")
    machine.set_driver("next", "Mesa 26", pp=1200, tg=70)
    machine.write_config()
    fixed = run(machine, jobs, again=True)
    assert (drivers(fixed), fixed.gate.result) == ([("Mesa 25.1", "Mesa 26")], "pass")
    assert driver_verdict_of(open_warehouse(), "run") == fixed


@pytest.mark.parametrize("fault", ["no_gpu", "out_of_memory"])
def test_a_driver_that_is_replaced_leaves_the_old_one_to_judge_against(machine, fault):
    machine.run_night(made.night(0))
    machine.set_driver("radv", "Mesa 25.2", fault=fault)
    jobs = planned(machine)
    assert run(machine, jobs, again=False).gate.result == "fail"
    machine.set_driver("radv", "Mesa 25.3", pp=800)
    verdict = run(machine, jobs, again=True)
    assert drivers(verdict) == [("Mesa 25.1", "Mesa 25.3")]
    assert outcomes(verdict)["pp8"] == ("worse", -20, 1)


def test_a_job_that_is_not_run_again_is_named_as_unjudged_and_a_green_one_is_measured_anew(machine):
    machine.add_models("zephyr")
    machine.run_night(made.night(0))
    machine.set_driver("radv", "Mesa 25.2", pp=1200, tg=70)
    first, second = planned(machine)
    assert run(machine, [first, second], again=False).gate.result == "pass"
    assert run(machine, [first], again=True).gate.result == "pass"
    assert [result.status for result in stored_results()] == [Status.OK] * 5
    machine.set_driver("radv", "Mesa 25.3", pp=1200, tg=70)
    verdict = run(machine, [first], again=True)
    assert drivers(verdict) == [("Mesa 25.1", "Mesa 25.3")] and verdict.title.endswith(", incomplete")
    (line,) = verdict.gate.reasons
    assert line.endswith("zephyr: it did not run on this driver")


def test_a_later_driver_is_never_the_old_one(machine):
    machine.run_night(made.night(0))
    machine.set_driver("radv", "Mesa 25.2", pp=800)
    (job,) = planned(machine)
    run_backfill_job(machine.config, open_warehouse(), job)
    machine.set_driver("radv", "Mesa 25.3")
    assert drivers(backfill(machine, [1])) == [("Mesa 25.1", "Mesa 25.2"), ("Mesa 25.2", "Mesa 25.3")]


def test_a_driver_that_never_saw_the_gpu_is_not_the_old_one_and_the_message_has_a_link(machine, warehouse):
    building(machine, [0], ran=[0], alerts={"base_url": "http://127.0.0.1:8080"})
    machine.set_driver("radv", "Mesa 25.2", fault="no_gpu")
    backfill(machine, [0])
    machine.set_driver("radv", "Mesa 25.3")
    verdict = backfill(machine, [0])
    assert drivers(verdict) == [("Mesa 25.1", "Mesa 25.3")]
    with warehouse.reading() as session:
        body = session.scalar(select(Message.body).filter_by(key=f"verdict {verdict.id}"))
    assert f"http://127.0.0.1:8080/plugin/gpubench/gpubench/verdicts/{verdict.id} " in body.split("\n")[-1]
