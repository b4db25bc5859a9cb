"""Kinds of fault from public bug reports, through `gpubench run`, the gate and the warehouse."""

import json
from pathlib import Path

import psutil
import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.host.capped_log import LOG_LIMIT_BYTES
from gpubench_ops.records import Status
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.results import read_log, read_results
from tests import fake_llama
from tests.llama_jobs import IdleGpu, outcomes, set_gpus

BOTH_GPUS = "CUDA0=NVIDIA GeForce RTX 5060;Vulkan0=Intel(R) Graphics (ARL);Vulkan1=NVIDIA GeForce RTX 5060"
ONE_TEST = {"prompts": [512], "generations": [], "sweep_ubatches": [], "kernel_prompt": None}


class Night:
    def __init__(self, folder, model, capsys):
        self._folder, self._model, self._capsys = folder, model, capsys

    def __call__(self, suites, backend="vulkan", **environments):
        """Each environment is given as its fake's settings. Returns the last stored result of each nightly job."""
        places = {
            name: {"backend": backend, "bin_dir": str(fake_llama.install(self._folder / name, **settings))}
            for name, settings in environments.items()
        }
        host = {"gpus": {"gpu0": {}}, "models": [str(self._model)], "environments": places}
        config = {"hosts": {"box": host}, "suites": {name: {"repeats": 1} | s for name, s in suites.items()}}
        (self._folder / "gpubench.yaml").write_text(json.dumps(config))
        self.exit_code = main(["run", "--config", str(self._folder / "gpubench.yaml")])
        self.report = self._capsys.readouterr().out
        with open_warehouse().reading() as session:
            stored = sorted(read_results(session), key=lambda s: s.result.started_at)
            self.logs = [read_log(session, s.result.id, run.log) for s in stored for run in s.result.runs]
        return {
            (s.result.job.suite, s.result.job.environment.name): s
            for s in stored
            if s.result.job.purpose == "nightly"
        }


@pytest.fixture
def night(tmp_path, gdn_model, capsys, monkeypatch):
    set_gpus(monkeypatch)
    return Night(tmp_path, gdn_model, capsys)


def test_valid_rows_from_the_cpu_are_a_failure_with_no_number(night, warehouse):
    rocm = {"devices": "ROCm0=Radeon 8060S"}
    stored = night({"gdn": ONE_TEST, "load_time": {}}, "hip", blind=rocm | {"fault": "no_gpu"}, good=rocm)
    for suite in ("gdn", "load_time"):
        assert stored[suite, "blind"].result.status is Status.CPU_FALLBACK
        assert "no ROCm-capable device" in stored[suite, "blind"].result.detail
        assert stored[suite, "blind"].valid == []
        assert stored[suite, "good"].valid
    assert night.exit_code == 1


def test_a_gpu_that_vanishes_in_the_middle_of_a_job_is_caught(night, tmp_path):
    fault = {"fault": "no_gpu", "fault_calls": "2", "calls": tmp_path / "calls"}
    result = night({"gdn": ONE_TEST}, env=fault)["gdn", "env"].result
    assert outcomes(result, "tokens_per_s") == {("pp512", 512): Status.CPU_FALLBACK}


def test_a_fall_back_too_slow_to_finish_is_not_called_a_timeout(night, tmp_path):
    slow = {"fault": "no_gpu", "sleep_s": 60}
    result = night({"gdn": ONE_TEST | {"timeout_s": 2}}, env=slow)["gdn", "env"].result
    assert result.status is Status.CPU_FALLBACK


def test_a_program_that_prompts_for_ever_is_ended_and_the_next_job_runs(night, gdn_model):
    stored = night({"load_time": {"timeout_s": 2}}, chatty={"fault": "prompt"}, good={})
    assert stored["load_time", "chatty"].result.status is Status.TIMEOUT
    assert stored["load_time", "good"].result.status is Status.OK
    assert LOG_LIMIT_BYTES / 2 < max(map(len, night.logs)) < LOG_LIMIT_BYTES + 100
    assert not [p for p in psutil.process_iter(["cmdline"]) if str(gdn_model) in (p.info["cmdline"] or ())]


def test_mmap_flags_come_from_the_help_and_a_rejection_is_no_load_time(night):
    stored = night(
        {"load_time": {"states": ["warm"]}},
        new={},
        old={"mmap_flag": "--no-mmap"},
        rejecting={"fault": "rejects"},
    )
    for name, flag in {"new": "--load-mode", "old": "--no-mmap"}.items():
        result = stored["load_time", name].result
        assert outcomes(result, "load_s") == {"warm": 1.5}
        assert flag in result.runs[-1].command
    assert stored["load_time", "rejecting"].result.status is Status.UNSUPPORTED
    assert stored["load_time", "rejecting"].valid == []


def test_a_device_lost_at_one_ubatch_keeps_the_other_three(night, warehouse):
    sweep = {"prompts": [], "generations": [], "kernel_prompt": None, "repeats": 2}
    result = night({"gdn": sweep}, env={"fault": "device_lost", "fault_when": "ub2048"})["gdn", "env"].result
    kept = {("pp2048", ubatch): 1000 for ubatch in (256, 512, 1024)}
    assert outcomes(result, "tokens_per_s") == kept | {("pp2048", 2048): Status.DEVICE_LOST}
    assert [m.status for m in result.measurements if m.is_failure] == [Status.DEVICE_LOST]
    assert night.exit_code == 1
    assert "| 2048   | device lost |" in Path(night.report.rpartition("Report: ")[2].strip()).read_text()


def test_disabled_gdn_is_not_unknown_and_slow_generation_stays_in_its_own_series(night):
    stored = night(
        {"gdn": ONE_TEST | {"generations": [128]}},
        off={"gdn": "disabled", "pp": 3160, "tg": 3.5},
        mute={"gdn": "silent"},
    )
    assert [stored["gdn", name].result.facts["gdn_mode"] for name in ("off", "mute")] == [
        "disabled",
        "unknown",
    ]
    speeds = {m.test: m.value for m in stored["gdn", "off"].valid if m.metric == "tokens_per_s"}
    assert speeds == {"pp512": 3160, "tg128": 3.5, "tg32 @ d8192": 3.5}


def test_the_configured_gpu_is_used_though_the_first_device_is_an_igpu(night, monkeypatch):
    set_gpus(monkeypatch, IdleGpu("NVIDIA GeForce RTX 5060", "nvidia"))
    stored = night(
        {"gdn": ONE_TEST}, both={"devices": BOTH_GPUS}, igpu={"devices": "Vulkan0=Intel(R) Graphics"}
    )
    result = stored["gdn", "both"].result
    assert result.facts["device"] == "Vulkan1: NVIDIA GeForce RTX 5060"
    assert result.facts["coopmat"] == "KHR_coopmat"
    assert result.fingerprint.build == "abc1234"
    assert stored["gdn", "igpu"].result.status is Status.ENVIRONMENT_ERROR
    assert stored["gdn", "igpu"].valid == []


def test_a_choice_of_devices_is_never_guessed(night):
    result = night({"gdn": ONE_TEST}, env={"devices": BOTH_GPUS})["gdn", "env"].result
    assert result.status is Status.ENVIRONMENT_ERROR
    assert "set the environment's `device`" in result.detail


def test_a_banner_among_the_rows_is_skipped_and_broken_output_is_no_result(night):
    stored = night(
        {"gdn": ONE_TEST}, **{fault: {"fault": fault} for fault in ("merged", "cut_row", "header_only")}
    )
    speeds = {name: outcomes(s.result, "tokens_per_s")["pp512", 512] for (_, name), s in stored.items()}
    assert speeds == {"merged": 1000, "cut_row": Status.NO_RESULT, "header_only": Status.NO_RESULT}
