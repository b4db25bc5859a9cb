import os
from pathlib import Path

import pytest

from gpubench_ops.records import Environment, Model, Status
from gpubench_ops.records.facts import ProfileFacts
from gpubench_ops.runner.measuring import measure
from gpubench_ops.runner.spread import spread_marks
from gpubench_ops.suites.gdn.suite import SUITE, GdnFacts, GdnSettings
from tests import fake_llama
from tests.llama.gguf_models import write_model
from tests.llama_jobs import SMALL_GDN, job_for, outcomes, run_suite, set_gpus
from tests.needs import missing

SMALL_POINTS = {("pp8", 512), ("pp16", 512), ("tg4", 512), ("pp16", 8)}


@pytest.fixture
def fake_job(gdn_model, tmp_path, monkeypatch):
    set_gpus(monkeypatch)

    def job(settings=None, model=gdn_model, **faults):
        programs = fake_llama.install(tmp_path / "bin", calls=tmp_path / "calls", **faults)
        return job_for("gdn", programs, model, backend="vulkan", **SMALL_GDN | (settings or {}))

    return job


def planned(path, backend="vulkan", **settings):
    environment = Environment(name="e", backend=backend)
    (case,) = SUITE.plan(GdnSettings(**settings), environment, [Model(name="m", path=path)])
    return [(p.test, p.params["n_ubatch"], p.metric) for p in case.points if p.watched]


def test_the_default_plan(gdn_model):
    speeds = [(test, 512, "tokens_per_s") for test in ("pp512", "pp1024", "pp2048", "tg128")]
    sweep = [
        ("pp2048", size, metric)
        for size in (256, 512, 1024, 2048)
        for metric in ("tokens_per_s", "peak_vram_mib")
    ]
    profile = [("pp512", 512, "kernel_us"), ("pp512", 512, "gpu_us"), ("tg8", 512, "gpu_us")]
    assert sorted(planned(gdn_model)) == sorted({*speeds, *sweep, *profile})
    assert planned(gdn_model, "cuda") == planned(gdn_model, kernel_prompt=None) == planned(gdn_model)[:-3]


def test_other_architectures_get_two_tests_at_each_depth(tmp_path):
    points = planned(write_model("grouped", tmp_path), depths=(0, 4096))
    assert [test for test, _, _ in points[:4]] == ["pp512", "tg128", "pp512 @ d4096", "tg128 @ d4096"]
    assert points[4:] == [("pp512", 512, "gpu_us"), ("tg8", 512, "gpu_us")]


def test_a_model_that_is_cut_short_costs_the_others_nothing(gdn_model, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(gdn_model.read_bytes()[:-100])
    models = [Model(name="cut", path=tmp_path / "cut.gguf"), Model(name="whole", path=gdn_model)]
    cases = SUITE.plan(GdnSettings(), Environment(name="e"), models)
    assert [case.model.name for case in cases] == ["cut", "whole"]


@pytest.mark.llama
@pytest.mark.parametrize(("build", "mode"), [("9222", "both"), ("current", "unknown")])
def test_a_real_build(build, mode, llama_builds, gdn_model, tmp_path):
    result = run_suite("gdn", llama_builds[build], gdn_model, tmp_path, **SMALL_GDN)
    assert result.status is Status.OK, result.detail
    speeds = outcomes(result, "tokens_per_s")
    assert speeds.keys() == SMALL_POINTS
    assert min(speeds.values()) > 0
    assert result.facts["gdn_mode"] == mode
    assert result.fingerprint.build.startswith("files-") == (build == "current")  # an archive has no commit


@pytest.mark.llama
@pytest.mark.parametrize("build", ["5649", "7423", "9222"])
def test_a_real_build_with_another_architecture_at_a_depth(build, llama_builds, tmp_path):
    model = write_model("grouped", tmp_path)
    result = run_suite("gdn", llama_builds[build], model, tmp_path, **SMALL_GDN | {"depths": (16,)})
    assert result.status is Status.OK, result.detail
    assert outcomes(result, "tokens_per_s").keys() == {("pp8 @ d16", 512), ("tg4 @ d16", 512)}
    assert result.facts["gdn_mode"] is None


@pytest.mark.llama
def test_a_real_build_that_finds_no_gpu_fails(llama_builds, gdn_model, tmp_path, monkeypatch):
    set_gpus(monkeypatch)
    no_driver = {"VK_ICD_FILENAMES": "/nowhere", "VK_DRIVER_FILES": "/nowhere"}
    for suite, settings in {"gdn": SMALL_GDN, "load_time": {}}.items():
        result = run_suite(
            suite,
            llama_builds["9222"],
            gdn_model,
            tmp_path,
            backend="vulkan",
            variables=no_driver,
            **settings,
        )
        assert result.status is Status.CPU_FALLBACK
        assert {m.value for m in result.measurements} == {None}


@pytest.mark.llama
def test_kernel_time_through_software_vulkan(llama_builds, gdn_model, tmp_path, monkeypatch):
    set_gpus(monkeypatch)
    driver = next(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"), None)
    if driver is None:
        missing("Mesa's software Vulkan driver")
    result = run_suite(
        "gdn",
        llama_builds["9222"],
        gdn_model,
        tmp_path,
        backend="vulkan",
        device="Vulkan0",
        variables={"GGML_VK_VISIBLE_DEVICES": "0", "VK_ICD_FILENAMES": str(driver)},
        **SMALL_GDN
        | {"prompts": (1,), "generations": (), "sweep_ubatches": (), "kernel_prompt": 1, "samples": 1},
    )
    assert result.status is Status.OK, result.detail
    assert outcomes(result, "kernel_us")["pp1", 512] > 0
    kernels = ProfileFacts.of(result).profiles["pp1"]
    assert sum(kernels.values()) == pytest.approx(outcomes(result, "gpu_us")["pp1", 512], rel=0.05)
    assert "llvmpipe" in result.facts["device"]
    assert result.facts["coopmat"] == "none"
    assert {run.backend for run in result.runs} == {"vulkan"}


def test_repeats_are_separate_processes_and_neither_warm_up_nor_profile_counts(fake_job, tmp_path):
    result = measure(fake_job({"repeats": 3}), tmp_path)
    for m in result.measurements:
        labels = [result.runs[index].label for index in m.runs]
        if m.metric == "tokens_per_s":
            assert [len(process) for process in m.samples] == [2, 2, 2]
            assert len(set(labels)) == 3
            assert not any(label.startswith(("warm-up", "profile")) for label in labels)
    assert outcomes(result, "kernel_us") == {("pp8", 512): 250}
    assert outcomes(result, "peak_vram_mib") == {("pp16", 8): Status.OK, ("pp16", 512): Status.OK}  # not zero


def test_gpu_time_and_the_profiles_leave_out_the_warm_up(fake_job, tmp_path):
    result = measure(fake_job(), tmp_path)
    times = {m.test: m.samples for m in result.measurements if m.metric == "gpu_us"}
    assert times == {"pp8": ((4000, 4000),), "tg8": ((32000, 32000),)}
    assert ProfileFacts.of(result).profiles == {
        "pp8": {"MUL_MAT f16 m=8 n=8 k=8": 3000, "GATED_DELTA_NET": 1000},
        "tg8": {"MUL_MAT f16 m=8 n=8 k=8": 24000, "GATED_DELTA_NET": 8000},
    }
    assert GdnFacts.of(result).gdn_mode == "both"
    assert GdnFacts.of(result.replace(facts={"kernels_us": {"ADD": 5}})).kernels_us == {"ADD": 5}


def test_a_capped_profile_is_unknown(fake_job, tmp_path):
    result = measure(fake_job({"sweep_ubatches": ()}, fault="long_log", fault_when="tg8"), tmp_path)
    assert outcomes(result, "gpu_us") == {("pp8", 512): 4000, ("tg8", 512): Status.OK}
    assert ProfileFacts.of(result).profiles.keys() == {"pp8"}


@pytest.mark.parametrize(("repeats", "loads"), [(1, 6), (3, 12)])
def test_the_loads_of_a_default_job(repeats, loads, gdn_model, tmp_path, monkeypatch):
    set_gpus(monkeypatch)
    programs = fake_llama.install(tmp_path / "bin")
    cold, result = (
        run_suite("gdn", programs, gdn_model, tmp_path, backend="vulkan", repeats=repeats) for _ in range(2)
    )
    assert (result.status, len(cold.runs), len(result.runs)) == (Status.OK, loads + 1, loads)
    assert "--verbose" in result.runs[0].command and "--progress" in result.runs[0].command
    for m in result.measurements:
        assert len(m.runs) == (1 if m.metric in ("peak_vram_mib", "wall_s") else repeats)


def test_one_process_sweeps_the_speeds_and_goes_on_after_a_failure(fake_job, tmp_path):
    job = fake_job({"sweep_ubatches": (2, 4, 8, 4096)}, fault="device_lost", fault_when="ub4 ")
    points = tuple(p for p in job.points if p.metric == "tokens_per_s" and p.params["n_ubatch"] != 512)
    result = measure(job.replace(points=points, warm_up=False), tmp_path)
    assert [run.label for run in result.runs] == [
        "warm-up",
        "pp16 ub2,4,8 #1",
        "pp16 ub8 #1",
        "pp16 ub4096 #1",
    ]
    assert list(outcomes(result, "tokens_per_s").values()) == [1000, Status.DEVICE_LOST, 1000, 1000]


@pytest.mark.parametrize(
    ("settings", "faults"), [({"depths": (16,)}, {}), ({}, {"fault": "crash", "fault_calls": "1"})]
)
def test_a_profile_that_cannot_warm_up_the_first_timed_process_does_not_stand_in(
    settings, faults, fake_job, tmp_path
):
    result = measure(fake_job(settings, **faults), tmp_path)
    first_timed = min(m.runs[0] for m in result.measurements if m.metric == "tokens_per_s")
    assert "warm-up" in [run.label for run in result.runs[:first_timed]]
    assert set(outcomes(result, "tokens_per_s").values()) == {50, 1000}


def test_a_cold_first_process_gives_no_watched_value_even_to_a_re_run(fake_job, tmp_path, home):
    def is_discarded(job):
        result = measure(job, tmp_path)
        assert outcomes(result, "gpu_us") == {("pp8", 512): 4000, ("tg8", 512): 32000}
        return not any(0 in m.runs for m in result.measurements if m.watched)

    job = fake_job({"sweep_ubatches": ()})
    again = job.replace(warm_up=False, points=[p for p in job.points if p.metric == "gpu_us"])
    assert [is_discarded(one) for one in (job, job, again)] == [True, False, False]
    fake_job(build="4567def")
    assert [is_discarded(one) for one in (again, again, job)] == [True, False, True]
    place = job.environment.place.replace(variables={"RADV_PERFTEST": "nogttspill"})
    assert is_discarded(again.replace(environment=job.environment.replace(place=place)))
    for mark in home.glob("cache/warm/*"):
        os.utime(mark, (0, 0))
    assert is_discarded(again)


def test_a_job_with_fewer_points_runs_only_those(fake_job, tmp_path):
    job = fake_job()
    measure(job, tmp_path)
    points = tuple(point for point in job.points if point.test == "tg4")
    result = measure(job.replace(points=points, warm_up=False), tmp_path)
    assert outcomes(result, "tokens_per_s") == {("tg4", 512): 50}
    assert len(result.runs) == 1


@pytest.mark.parametrize(
    ("fault", "test", "status"),
    [
        ("crash", "pp8", Status.CRASHED),
        ("no_context", "pp8", Status.CRASHED),
        ("hang", "tg4", Status.TIMEOUT),
    ],
)
def test_one_failed_test_keeps_those_that_share_its_process(fault, test, status, fake_job, tmp_path):
    job = fake_job({"kernel_prompt": None}, fault=fault, fault_when=test)
    result = measure(job.replace(timeout_s=2 if fault == "hang" else 60), tmp_path)
    good = {point: 50 if point[0] == "tg4" else 1000 for point in SMALL_POINTS}
    assert outcomes(result, "tokens_per_s") == good | {(test, 512): status}
    assert result.status is status


def test_a_model_that_does_not_load_is_tried_once(fake_job, tmp_path):
    result = measure(fake_job(fault="no_model"), tmp_path)
    assert (result.status, len(result.runs)) == (Status.CRASHED, 1)


def test_the_build_is_what_the_run_says_though_the_programs_look_the_same(fake_job, tmp_path, monkeypatch):
    job = fake_job({"sweep_ubatches": (), "kernel_prompt": None})
    assert measure(job, tmp_path).fingerprint.build == "abc1234"
    monkeypatch.setenv("FAKE_LLAMA_BUILD", "def5678")
    assert measure(job, tmp_path).fingerprint.build == "def5678"


@pytest.mark.parametrize(
    ("samples", "marks"),
    [
        ([[100, 101], [106, 107], [95, 94]], []),
        ([[100]], []),
        ([[100, 100], [140, 140]], ["unstable"]),
        ([[80, 120], [120, 80]], ["unstable"]),
        ([[19114, 42449, 42717, 43465, 42799], [19693, 42522, 42891, 43377, 43379]], []),  # CUDA on an H100
        ([[19114, 19693, 42717, 43465, 42799]], ["unstable"]),
    ],
)
def test_unstable_samples_are_marked(samples, marks):
    assert spread_marks(samples) == marks
