"""The real pynvml, over a stand-in for NVIDIA's library that answers as an H100 does."""

import ctypes
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pynvml
import pytest

from gpubench_ops.errors import GpuMissing, JobFailed, ProcessesWillNotEnd
from gpubench_ops.host.gpus import nvml, select_gpu
from gpubench_ops.host.supervisor import Command, supervise
from gpubench_ops.night import gpu_health
from gpubench_ops.records import Place, Status
from tests import made

MIB = 2**20
NOT_AVAILABLE = 2**64 - 1


def gives(value):
    def call(*arguments):
        next(argument for argument in reversed(arguments) if hasattr(argument, "_obj"))._obj.value = value
        return 0

    return call


def writes(text):
    def call(*arguments):
        next(argument for argument in arguments if isinstance(argument, ctypes.Array)).value = text
        return 0

    return call


def fills(**fields):
    def call(handle, reference):
        for name, value in fields.items():
            setattr(reference._obj, name, value)
        return 0

    return call


def lists(read):
    def call(handle, count, entries):
        listed = read()
        count._obj.value = len(listed)
        if entries is None:
            return pynvml.NVML_ERROR_INSUFFICIENT_SIZE if listed else 0
        for entry, (pid, size) in zip(entries, listed.items(), strict=False):
            entry.pid, entry.usedGpuMemory = pid, size
        return 0

    return call


@pytest.fixture
def library(monkeypatch):
    functions = SimpleNamespace(
        nvmlInitWithFlags=lambda flags: 0,
        nvmlDeviceGetCount_v2=gives(1),
        nvmlDeviceGetHandleByIndex_v2=lambda index, handle: 0,
        nvmlDeviceGetPciInfo_v3=fills(busId=b"00000000:C1:00.0"),
        nvmlDeviceGetName=writes(b"NVIDIA H100 80GB HBM3"),
        nvmlDeviceGetUUID=writes(b"GPU-0123"),
        nvmlSystemGetDriverVersion=writes(b"580.95.05"),
        nvmlDeviceGetMemoryInfo_v2=fills(total=81559 * MIB, reserved=480 * MIB, used=4 * MIB),
        nvmlDeviceGetMemoryInfo=fills(total=81559 * MIB, used=484 * MIB),
        nvmlDeviceGetComputeRunningProcesses_v3=lists(dict),
        nvmlDeviceGetGraphicsRunningProcesses_v3=lists(dict),
        nvmlDeviceGetPowerUsage=gives(350_000),
        nvmlDeviceGetTotalEnergyConsumption=gives(1_000_000),
        nvmlDeviceGetTemperature=gives(61),
        nvmlDeviceGetClockInfo=gives(1755),
        nvmlDeviceGetMaxClockInfo=gives(1980),
        nvmlDeviceGetEnforcedPowerLimit=gives(700_000),
        nvmlDeviceGetCurrentClocksThrottleReasons=gives(pynvml.nvmlClocksThrottleReasonGpuIdle),
    )
    monkeypatch.setattr(pynvml, "nvmlLib", functions)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr("gpubench_ops.host.gpus.SOURCES", [nvml.find])
    return functions


def measured(script):
    with supervise(Place(), select_gpu(None), whole_host=False) as supervisor:
        return supervisor.run(Command([sys.executable, "-S", "-c", script], "job", timeout_s=60))


def test_identity_memory_and_fingerprint(library):
    gpu = select_gpu("C1:00.0")
    assert gpu.identity == select_gpu("gpu-0123").identity
    assert (gpu.identity.address, gpu.used_mib(), gpu.total_mib()) == ("0000:c1:00.0", 4, 81079)
    assert gpu.throttling() == set()
    assert gpu.fingerprint() == {
        "gpu_name": "NVIDIA H100 80GB HBM3",
        "driver": "580.95.05",
        "power_limit_w": "700",
        "max_clock_mhz": "1980",
    }


def test_a_gpu_must_be_there_and_be_named_among_several(library):
    with pytest.raises(JobFailed, match=r"GPU 02:00.0 is not there; found: 0000:c1:00.0 \(NVIDIA H100"):
        select_gpu("02:00.0")
    pynvml._nvmlGetFunctionPointer_cache["nvmlDeviceGetCount_v2"] = gives(2)
    with pytest.raises(JobFailed, match="several GPUs"):
        select_gpu(None)


def test_an_old_driver_gives_its_first_version_of_memory(library):
    del library.nvmlDeviceGetMemoryInfo_v2
    assert (select_gpu(None).used_mib(), select_gpu(None).total_mib()) == (484, 81559)


def test_a_process_in_both_lists_counts_once_and_unknown_is_not_zero(library):
    library.nvmlDeviceGetComputeRunningProcesses_v3 = lists(lambda: {7: 100 * MIB, 8: NOT_AVAILABLE, 9: 0})
    library.nvmlDeviceGetGraphicsRunningProcesses_v3 = lists(lambda: {7: 100 * MIB, 10: 5 * MIB})
    assert select_gpu(None).processes() == {7: 100, 8: None, 9: None, 10: 5}


def test_a_driver_that_was_upgraded_under_us_is_reported(library, caplog):
    library.nvmlInitWithFlags = lambda flags: pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    assert nvml.find() == []
    assert "version mismatch" in caplog.text


def test_a_supervised_run_has_every_reading(library, tmp_path):
    told = tmp_path / "pid"
    told.touch()
    library.nvmlDeviceGetComputeRunningProcesses_v3 = lists(
        lambda: {int(pid): 1284 * MIB for pid in told.read_text().split()}
    )
    library.nvmlDeviceGetCurrentClocksThrottleReasons = gives(pynvml.nvmlClocksThrottleReasonSwPowerCap)
    finished = measured(
        f"import os, time; open({str(told)!r}, 'w').write(str(os.getpid())); time.sleep(0.5);"
        "print(os.environ['CUDA_VISIBLE_DEVICES'])"
    )
    seen = finished.run.telemetry
    assert finished.stdout == "GPU-0123\n"
    assert (seen.peak_vram_mib, seen.vram_source) == (1284, "nvml: the job's processes")
    assert (seen.mean_power_w, seen.max_temperature_c, seen.median_clock_mhz) == (350, 61, 1755)
    assert (seen.throttled, seen.other_processes, seen.unknown) == (("power cap",), (), {})
    assert seen.energy_j >= 350 * 0.5
    assert max(point.vram_mib or 0 for point in seen.trace) == 1284


def test_programs_share_their_shaders_even_while_both_run(library):
    names = (f"os.environ['__GL_SHADER_DISK_CACHE_{name}']" for name in ("APP_NAME", "READ_ONLY_APP_NAME"))
    written, read = measured(f"import os; print({', '.join(names)})").stdout.split()
    assert {f"{written}0", f"{written}1"} <= set(read.split(";"))


@pytest.mark.parametrize(
    ("code", "words"),
    [(pynvml.NVML_ERROR_NOT_SUPPORTED, "Not Supported"), (pynvml.NVML_ERROR_NO_PERMISSION, "Permissions")],
    ids=["dgx-spark", "mig-in-a-container"],
)
def test_unreadable_memory_is_null_with_a_reason_and_the_run_is_kept(library, code, words):
    library.nvmlDeviceGetMemoryInfo_v2 = library.nvmlDeviceGetComputeRunningProcesses_v3 = lambda *_: code
    finished = measured("import time; time.sleep(0.1)")
    seen = finished.run.telemetry
    assert finished.ok
    assert (seen.peak_vram_mib, seen.total_vram_mib, seen.mean_power_w) == (None, None, 350)
    assert words in seen.unknown["peak_vram_mib"]
    assert words in seen.unknown["total_vram_mib"]


@pytest.mark.parametrize(
    ("code", "is_dead"),
    [
        (pynvml.NVML_ERROR_GPU_IS_LOST, True),
        (pynvml.NVML_ERROR_RESET_REQUIRED, True),
        (pynvml.NVML_ERROR_NO_PERMISSION, False),
    ],
)
def test_the_drivers_code_tells_a_dead_gpu_from_an_unreadable_one(library, monkeypatch, code, is_dead):
    monkeypatch.setattr(gpu_health, "RESET_WAIT_S", 0)
    library.nvmlDeviceGetMemoryInfo_v2 = lambda handle, memory: code
    assert bool(gpu_health.probe(made.job(suite="vram_sweep"))) == is_dead


@pytest.mark.parametrize(
    ("failure", "fault"),
    [
        (GpuMissing("in any words"), "in any words"),
        (ProcessesWillNotEnd("in any words"), "in any words"),
        (JobFailed(Status.ENVIRONMENT_ERROR, "the container is not there"), None),
    ],
)
def test_the_kind_of_a_failure_and_not_its_wording_says_that_a_gpu_is_dead(monkeypatch, failure, fault):
    monkeypatch.setattr(gpu_health, "RESET_WAIT_S", 0)
    monkeypatch.setattr(gpu_health, "device_of", Mock(side_effect=failure))
    assert gpu_health.probe(made.job()) == fault


def test_the_successors_of_deprecated_calls_come_first(library):
    del library.nvmlDeviceGetTemperature, library.nvmlDeviceGetCurrentClocksThrottleReasons
    library.nvmlDeviceGetTemperatureV = fills(temperature=70)
    library.nvmlDeviceGetCurrentClocksEventReasons = gives(0x20)
    (gpu,) = nvml.find()
    assert (gpu.temperature_c(), gpu.throttling(), gpu.shares_host_memory) == (
        70,
        {"thermal slowdown"},
        False,
    )


def test_a_gpu_with_no_memory_of_its_own_shares_the_hosts(library):
    library.nvmlDeviceGetMemoryInfo_v2 = lambda *_: pynvml.NVML_ERROR_NOT_SUPPORTED
    assert nvml.find()[0].shares_host_memory
