"""Whole nights on a made-up machine."""

import json
import subprocess
from datetime import timedelta

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.experiments import standalone as night
from gpubench_ops.night import gpu_health
from gpubench_ops.night.planning import plan_night
from gpubench_ops.night.running import final_results, run_job
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.records import Purpose, Status, utc_now
from gpubench_ops.warehouse import open_warehouse
from tests import made
from tests.fake_machine import HOST, at_one, stored_results
from tests.llama_jobs import IdleGpu, set_gpus


def planned(machine, number=0, **options):
    return plan_night(machine.config, HOST, open_warehouse(), as_of=at_one(made.night(number)), **options)


def statuses(summary):
    return [s.result.status for s in summary.results if s.result.job.suite == "gdn"]


def test_suites_choose_by_pattern(machine):
    machine.add_models("Llama-70B", "llama-8b")
    machine.add_environment("rocm7")
    machine.write_config(gdn={"models": ["llama*", "!*70b"], "pinned": ["rocm*/llama-8b"]})
    assert [(job.label, job.pinned) for job in planned(machine).jobs] == [
        ("gdn / rocm7 / llama-8b", True),
        ("gdn / radv / llama-8b", False),
    ]


def test_a_memory_sweep_is_weekly_and_one_point_of_it_nightly(machine):
    machine.write_config(
        suites={"llama_memory": {}, "vram_sweep": {"workloads": {"w": {"command": "run {batch_size}"}}}}
    )
    first = planned(machine).jobs
    assert sorted((job.suite, job.part, len(job.points) > 1) for job in first) == [
        (suite, part, not part) for suite in ("llama_memory", "vram_sweep") for part in ("", "nightly point")
    ]
    made.store(open_warehouse(), [made.result(job, [1] * len(job.points)) for job in first])
    assert [job.part for job in planned(machine, 6).jobs] == ["nightly point"] * 2
    assert len(planned(machine, 7).jobs) == 4


def test_what_does_not_fit_is_deferred_not_red_and_first_the_next_night(machine):
    machine.add_models("zephyr")
    machine.write_config(host={"window_hours": 35 / 3600})  # a first guess is 20 s a job
    first = machine.run_night(made.night(0))
    assert [deferral.job.model.name for deferral in first.plan.deferred] == ["zephyr"]
    assert not first.red and not first.missing and "do not fit" in first.report.read_text()
    second = planned(machine, 1)
    assert second.jobs[0].model.name == "zephyr"


def test_a_night_that_starts_after_its_window_defers_everything(machine):
    plan = planned(machine, started=utc_now() - timedelta(hours=9))
    assert (plan.jobs, [deferral.reason for deferral in plan.deferred]) == (
        (),
        ["the host's time window closed"],
    )


def test_the_window_ends_a_running_job_and_refuses_one_that_cannot_finish(machine):
    machine.set_driver("radv", "Mesa 25.1", fault="hang")
    soon = {"deadline": utc_now() + timedelta(seconds=3)}
    (job,) = planned(machine).jobs
    (refused,) = run_job(job.replace(**soon | {"expected_s": 600}), spool_folder())
    assert (refused.status, machine.calls) == (Status.DEFERRED, []) and "takes 10 minutes" in refused.detail
    (cut,) = run_job(job.replace(**soon | {"pinned": True}), spool_folder())
    assert (cut.status, cut.detail) == (Status.DEFERRED, "the host's time window closed")


@pytest.mark.parametrize(("calls", "outcome"), [("2", Status.OK), ("", Status.CRASHED)])
def test_a_crash_is_retried_once(machine, calls, outcome):
    machine.set_driver("radv", "Mesa 25.1", fault="crash", fault_calls=calls)
    summary = machine.run_night(made.night(0))
    assert statuses(summary) == [Status.CRASHED, outcome] and summary.red == (outcome is not Status.OK)


def test_a_retry_that_is_deferred_leaves_the_crash_standing():
    job = made.job()
    crash, deferred = made.result(job, [Status.CRASHED]), made.result(job, [Status.DEFERRED], minute=5)
    assert final_results([crash, deferred]) == [crash]


def test_three_failing_nights_make_a_known_failure_retried_weekly_or_on_a_new_driver(machine):
    machine.set_driver("radv", "Mesa 25.1", fault="out_of_memory")
    assert [machine.run_night(made.night(number)).red for number in range(3)] == [True] * 3
    resting = machine.run_night(made.night(3))
    assert not resting.red and not resting.plan.jobs and "known failure" in resting.plan.deferred[0].reason
    assert not planned(machine, 8).jobs
    retried = machine.run_night(made.night(9))
    assert statuses(retried) == [Status.OUT_OF_MEMORY] and not retried.red
    machine.set_driver("radv", "Mesa 25.2")
    assert statuses(machine.run_night(made.night(10))) == [Status.OK]
    assert planned(machine, 11).jobs[0].known_failures == ()


def test_a_known_failure_rests_alone_and_the_other_tests_go_on(machine):
    machine.set_driver("radv", "Mesa 25.1", fault="out_of_memory", fault_when="tg4")
    summaries = [machine.run_night(made.night(number)) for number in range(4)]
    assert [summary.red for summary in summaries] == [True, True, True, False]
    assert [point.test for point in summaries[-1].plan.jobs[0].points if point.watched] == ["pp8"]


def test_a_dead_gpu_stops_the_host_once_and_it_resumes_when_the_gpu_answers(machine, monkeypatch):
    monkeypatch.setattr(gpu_health, "RESET_WAIT_S", 0)
    machine.add_models("zephyr")
    machine.set_driver("radv", "Mesa 25.1", fault="device_lost", devices="")
    first = machine.run_night(made.night(0))
    assert first.red and statuses(first) == [Status.DEVICE_LOST, Status.DEFERRED]
    assert machine.events == ["before", "after"]
    assert not machine.run_night(made.night(1)).plan.jobs
    assert [result.status for result in stored_results("host")] == [Status.DEVICE_LOST]
    machine.set_driver("radv", "Mesa 25.1")
    assert statuses(machine.run_night(made.night(2))) == [Status.OK, Status.OK]
    assert [result.status for result in stored_results("host")] == [Status.DEVICE_LOST, Status.OK]


def test_a_gpu_that_recovers_stops_nothing(machine):
    machine.add_models("zephyr")
    machine.set_driver("radv", "Mesa 25.1", fault="device_lost", fault_when="qwen")
    assert statuses(machine.run_night(made.night(0))) == [Status.DEVICE_LOST, Status.OK]


def test_a_busy_gpu_defers_the_job_and_names_the_process(machine, monkeypatch):
    with subprocess.Popen(["sleep", "61"]) as server:
        gpu = IdleGpu(used=6000)
        gpu.processes = lambda: {server.pid: 6000}
        set_gpus(monkeypatch, gpu)
        summary = machine.run_night(made.night(0))
        server.kill()
    (result,) = stored_results()
    assert result.status is Status.DEFERRED and "sleep" in result.detail and str(server.pid) in result.detail
    assert not summary.red and machine.calls == []


def test_a_job_waits_for_the_gpu_and_for_enough_free_memory(monkeypatch):
    monkeypatch.setattr(gpu_health, "_POLL_S", 0.01)
    gpu, readings = IdleGpu(), [100, 6000, 6000]
    gpu.used_mib = readings.pop
    gpu_health.wait_until_idle(gpu, made.job(), 60, lambda: None)
    assert readings == []
    desktop = IdleGpu(used=500)
    desktop.processes = lambda: {1: 500}
    blocked = [bool(gpu_health.why_busy(desktop, made.job().gpu, mib)) for mib in (7000, 8100, 20000)]
    assert blocked == [False, True, False]  # the last could never fit, so its failure is stored


def test_rerunning_a_night_that_others_have_followed_is_a_backfill(machine):
    machine.add_environment("radv", refresh=machine.note("refresh"))
    machine.write_config()
    for number in (0, 1, 1, 0):
        machine.run_night(made.night(number))
    assert [result.job.purpose for result in stored_results()] == [Purpose.NIGHTLY] * 3 + [Purpose.BACKFILL]
    assert machine.events.count("refresh") == 3


def test_a_commit_that_does_not_build_is_a_stored_failure_and_others_go_on(machine):
    machine.commit(at_one(made.night(-1)))
    machine.add_environment("built", builds=True)
    machine.add_environment("unbuilt", builds=True, cmake={"CMAKE_TOOLCHAIN_FILE": "/absent"})
    machine.write_config()
    assert machine.run_night(made.night(0)).red
    outcomes = {result.job.environment.name: result.status for result in stored_results()}
    assert outcomes == {"radv": Status.OK, "built": Status.OK, "unbuilt": Status.BUILD_FAILED}


def test_a_dead_gpu_is_one_alert(machine, monkeypatch, capsys):
    monkeypatch.setattr(gpu_health, "RESET_WAIT_S", 0)
    machine.add_models("zephyr")
    machine.set_driver("radv", "Mesa 25.1", fault="device_lost", devices="")
    night.run_night(machine.config, HOST)
    main(["check", "--json"])
    assert [alert["kind"] for alert in json.loads(capsys.readouterr().out)["alerts"]] == ["failure"]
