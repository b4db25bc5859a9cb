"""The depth that a model gets when the config names none."""

import re

import pytest

from gpubench_ops.experiments.turns import with_server
from gpubench_ops.records import Environment, Gpu, Model, Purpose, Status, utc_now
from gpubench_ops.runner.attempt import attempt
from gpubench_ops.runner.measuring import measure, prepared
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.runner.suite import Room
from gpubench_ops.suites.gdn import depth
from gpubench_ops.suites.gdn.suite import GdnSettings
from tests import fake_llama
from tests.fake_machine import machine  # noqa: F401
from tests.llama.gguf_models import write_model
from tests.llama_jobs import SMALL_GDN, IdleGpu, job_for, set_gpus

SUITE = all_suites()["gdn"]


def at_depth(path, *, backend="vulkan", hours=8, flags=None, host="box", gpu=None, **settings):
    chosen, environment = GdnSettings(**settings), Environment(name="here", backend=backend)
    (case,) = SUITE.plan(chosen, environment, [Model(name=path.stem, path=path)])
    case = SUITE.under(case, flags) if flags else case
    sized = SUITE.sized(chosen, case, Room(host, gpu or Gpu(), environment, hours))
    assert sized.points[: len(case.points)] == list(case.points)
    return sized.points[len(case.points) :]


def named(points):
    return [(point.test, point.params.get("type_k"), point.params.get("type_v")) for point in points]


@pytest.fixture(autouse=True)
def _a_gpu(monkeypatch):
    set_gpus(monkeypatch, IdleGpu(total=24000))


def test_one_point_and_one_with_a_quantized_cache(gdn_model):
    assert named(at_depth(gdn_model)) == [("tg32 @ d8192", None, None), ("tg32 @ d8192", "q8_0", "q8_0")]
    assert at_depth(gdn_model, backend="cpu")[0].test == "tg32 @ d1024"
    assert at_depth(gdn_model, flags={"n_cpu_moe": 4})[0].test == "tg32 @ d1024"
    assert at_depth(gdn_model, depths=[0]) == at_depth(gdn_model, generations=[]) == []


def test_no_cache_is_quantized_against_the_flags_or_the_model(gdn_model, tmp_path):
    assert named(at_depth(gdn_model, flags={"type_k": "q4_0"})) == [("tg32 @ d8192", "q4_0", None)]
    assert (
        len(at_depth(gdn_model, flags={"flash_attn": 0}))
        == len(at_depth(write_model("mamba", tmp_path)))
        == 1
    )


@pytest.mark.parametrize(
    ("trained", "parameters", "weights_mib", "hours", "expected"),
    [
        (131072, 8e9, 5000, 8, 8192),
        (4096, 8e9, 5000, 8, 2048),
        (131072, 8e9, 20000, 8, 2048),
        (131072, 70e9, 5000, 2, 2048),
        (131072, 8e9, 23000, 8, None),
        (512, 8e9, 5000, 8, None),
    ],
)
def test_it_is_sized_to_the_model_the_memory_and_the_window(
    gdn_model, monkeypatch, trained, parameters, weights_mib, hours, expected
):
    monkeypatch.setattr(depth, "_size_of", lambda *_: depth._Size(trained, parameters, weights_mib, None))
    assert [point.test for point in at_depth(gdn_model, hours=hours)] == [f"tg32 @ d{expected}"] * bool(
        expected
    )


@pytest.mark.parametrize(("purpose", "later"), [(Purpose.NIGHTLY, 512), (Purpose.MANUAL, 1024)])
def test_a_depth_that_a_night_measured_stays(gdn_model, tmp_path, purpose, later):
    programs = fake_llama.install(tmp_path / "bin", devices="")
    job = job_for("gdn", programs, gdn_model).replace(purpose=purpose)
    where = {"backend": "cpu", "host": job.host, "gpu": job.gpu}
    result = measure(job.replace(points=at_depth(gdn_model, hours=0.0007, **where)), tmp_path / "out")
    assert [(m.test, m.value) for m in result.measurements] == [("tg32 @ d512", 50)] * 2
    assert at_depth(gdn_model, **where)[0].test == f"tg32 @ d{later}"


@pytest.mark.parametrize(("build", "has_depth"), [("2024", False), ("5649", True), ("current", True)])
def test_a_real_build_measures_both_or_says_that_it_cannot(llama_builds, tmp_path, build, has_depth):
    model = write_model("grouped", tmp_path)
    job = job_for("gdn", llama_builds[build], model, **SMALL_GDN | {"depths": None})
    points = at_depth(model, backend="cpu", threads=1)
    result = measure(job.replace(points=[*job.points, *points]), tmp_path / "out")
    assert result.status is Status.OK, result.detail
    assert [bool(m.value) for m in result.measurements if m.point in points] == [has_depth] * 2


def test_a_night_plans_them_and_its_report_tells_them_apart(machine):  # noqa: F811
    machine.write_config(gdn={"depths": None, "repeats": 1})
    report = machine.run_night(machine.config.night_of(utc_now())).report.read_text()
    assert "| tg32 @ d8192 " in report and "| tg32 @ d8192, q8_0 cache " in report
    assert "The fastest settings" not in report


@pytest.mark.parametrize("build", ["9222", "current"])
def test_turns_at_depth_fill_a_recurrent_models_cache_once(llama_builds, gdn_model, tmp_path, build):
    job = with_server(job_for("gdn", llama_builds[build], gdn_model))
    job = job.replace(points=at_depth(gdn_model, backend="cpu", hours=0.0007, threads=1)[1:])
    with (
        attempt(job, tmp_path) as this,
        prepared(job, this, lambda _: None, lambda: None) as bench,
        SUITE.resident(job, GdnSettings(), bench) as loaded,
    ):
        turn = loaded()
        speeds = [turn(job.points[0])[job.points[0]] for _ in range(15)]
    assert min(speeds) > 0
    (log,) = this.folder.glob("*turns*.log")
    processed = re.findall(r"prompt eval time =.*?/ +(\d+) tokens", log.read_text())
    assert processed[:14] == ["512", *["1"] * 13]
    assert int(processed[14]) == 512  # it had drifted too deep, and begins again
