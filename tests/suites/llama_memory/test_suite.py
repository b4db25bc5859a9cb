from datetime import date
from types import SimpleNamespace

import psutil
import pytest
from pydantic import ValidationError

from gpubench_ops.llama.memory.prediction import predict
from gpubench_ops.llama.memory.sweep import read_sweep, run_shape
from gpubench_ops.llama.memory_sizes import RunShape
from gpubench_ops.records import Environment, Job, Model, Purpose, Status
from gpubench_ops.runner.measuring import measure
from gpubench_ops.suites.llama_memory.suite import SUITE, LlamaMemorySettings
from tests import fake_llama
from tests.llama.gguf_models import write_gguf, write_model

SMALL = {"contexts": [256, 1024, 4096], "ubatch": 32, "sweep_ubatches": [64], "kv_types": ["q8_0"]}


def plan(path, environment, **settings):
    [case] = SUITE.plan(LlamaMemorySettings(**settings), environment, [Model(name="m", path=path)])
    return case


def sweep(path, bin_dir, tmp_path):
    environment = Environment(name="here", bin_dir=str(bin_dir))
    case = plan(path, environment, **SMALL)
    job = Job(
        suite=SUITE.name,
        purpose=Purpose.MANUAL,
        night=date(2026, 1, 1),
        host="box",
        environment=environment,
        model=case.model,
        points=case.points,
        settings=SMALL,
    )
    return measure(job, tmp_path / "results")


def faulty_build(real, folder, context, fault):
    """The real program, but for a fault at one context."""
    script = f'case "$*" in *"--ctx-size {context} "*) {fault};; esac\nexec "{real}/llama-completion" "$@"\n'
    (folder / "llama-completion").write_text("#!/bin/sh\n" + script)
    (folder / "llama-completion").chmod(0o755)
    return folder


def test_the_plan_moves_one_axis_at_a_time_within_the_trained_context(gdn_model):
    points = plan(gdn_model, Environment(name="gpu", backend="vulkan")).points
    runs = [run_shape(point.params) for point in points]
    assert {point.metric for point in points} == {"peak_vram_mib"}
    assert [run.context for run in runs[:5]] == [2048, 4096, 8192, 16384, 32768]
    assert runs[5:8] == [RunShape(4096, ubatch) for ubatch in (256, 1024, 2048)]
    assert runs[8:] == [RunShape(c, 512, kv_type) for kv_type in ("q8_0", "q4_0") for c in (2048, 32768)]


def test_a_model_without_a_cache_has_no_kv_axis(tmp_path):
    points = plan(write_model("mamba", tmp_path), Environment(name="cpu")).points
    assert {(point.metric, point.params["kv_type"]) for point in points} == {("peak_ram_mib", "f16")}


def test_an_unknown_architecture_is_still_measured(tmp_path):
    assert len(plan(write_gguf(tmp_path / "m.gguf", "novel"), Environment(name="cpu"), **SMALL).points) == 6


def test_a_bad_kv_type_is_refused():
    with pytest.raises(ValidationError, match="choose from f32"):
        LlamaMemorySettings(kv_types=["q8"])


@pytest.mark.llama
@pytest.mark.parametrize("build", ["5649", "current"])
def test_a_real_sweep_calibrates(llama_builds, tmp_path, build):
    result = sweep(write_model("grouped", tmp_path), llama_builds[build], tmp_path)
    assert result.status == Status.OK, result.detail
    assert [printed["host_kv_mib"] for printed in result.facts["buffers"][:3]] == [0.38, 1.5, 6]
    calibration = read_sweep(result).calibration
    assert not calibration.on_gpu
    for peak in (m for m in result.measurements if m.value is not None):
        assert predict(calibration.layout, run_shape(peak.params), calibration).total_mib == pytest.approx(
            peak.value
        )


@pytest.mark.llama
def test_running_out_of_memory_is_a_bound_not_a_failure(llama_builds, gdn_model, tmp_path):
    bin_dir = faulty_build(llama_builds["current"], tmp_path, 1024, "echo CUDA error: out of memory; exit 1")
    result = sweep(gdn_model, bin_dir, tmp_path)
    assert result.status == Status.OK, result.detail
    first, failed, skipped, *others = result.measurements
    assert (failed.status, skipped.status, skipped.runs) == (Status.OUT_OF_MEMORY, Status.OUT_OF_MEMORY, ())
    assert {m.status for m in (first, *others)} == {Status.OK}


@pytest.mark.llama
@pytest.mark.parametrize(
    ("context", "message", "status", "good"),
    [
        (256, "CUDA error: out of memory", Status.OUT_OF_MEMORY, 0),
        (1024, "ErrorDeviceLost", Status.DEVICE_LOST, 5),
    ],
)
def test_real_failures_fail_the_job(llama_builds, gdn_model, tmp_path, context, message, status, good):
    result = sweep(
        gdn_model,
        faulty_build(llama_builds["current"], tmp_path, context, f"echo {message}; exit 1"),
        tmp_path,
    )
    assert (result.status, sum(m.status is Status.OK for m in result.measurements)) == (status, good)


@pytest.mark.llama
def test_what_would_exhaust_the_host_is_not_run(llama_builds, gdn_model, tmp_path, monkeypatch):
    memory = SimpleNamespace(**psutil.virtual_memory()._asdict() | {"available": 1 << 20})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    result = sweep(gdn_model, llama_builds["current"], tmp_path)
    assert (result.status, result.runs, read_sweep(result)) == (Status.OK, (), None)
    assert "the host has room for" in result.measurements[0].reason


@pytest.mark.llama
def test_a_run_that_loses_its_log_is_repeated(llama_builds, gdn_model, tmp_path):
    once = f'mkdir "{tmp_path}/lost" 2>/dev/null && exit 0'
    result = sweep(gdn_model, faulty_build(llama_builds["current"], tmp_path, 1024, once), tmp_path)
    assert (result.status, (tmp_path / "lost").exists()) == (Status.OK, True)


def test_a_log_with_no_load_time_costs_as_many_loads_as_the_message_says(gdn_model, tmp_path):
    programs = fake_llama.install(tmp_path / "bin", devices="", fault="cut_log", calls=tmp_path / "calls")
    result = sweep(gdn_model, programs, tmp_path)
    assert result.status is Status.NO_RESULT and "8 times in a row" in result.detail
    assert len(fake_llama.calls(tmp_path / "calls")) == 8
