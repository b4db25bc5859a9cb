import platform

import pytest

from gpubench_ops.errors import JobFailed
from gpubench_ops.host.privacy.keyed_hash import keyed_hash
from gpubench_ops.host.supervisor import supervise
from gpubench_ops.records import Environment, Place
from gpubench_ops.runner.survey import survey, vulkan_driver
from tests.llama.tiny_source import write_tree


def surveyed(place, backend="cpu"):
    with supervise(place, None, whole_host=False) as supervisor:
        return survey(supervisor, Environment(name="e", place=place, backend=backend))


def test_the_fingerprint_shows_variables_but_no_secret():
    variables = {
        "HF_TOKEN": "hunter2",
        "https_proxy": "http://me:hunter2@proxy",
        "TOKENIZERS_PARALLELISM": "0",
    }
    fields = surveyed(Place(variables=variables))
    assert fields["variables"] == (
        f"HF_TOKEN={keyed_hash('hunter2')} TOKENIZERS_PARALLELISM=0 https_proxy={keyed_hash('http://proxy')}"
    )
    assert fields["os"] == platform.freedesktop_os_release()["PRETTY_NAME"]
    assert (fields["kernel"], fields["image"], fields["driver"]) == (platform.release(), None, None)


def test_rocms_version_is_the_driver(tmp_path):
    write_tree(tmp_path, {".info/version": "6.4.2-120\n"})
    assert surveyed(Place(variables={"ROCM_PATH": str(tmp_path)}), "hip")["driver"] == "ROCm 6.4.2-120"


def test_an_environment_that_does_not_start_fails():
    with pytest.raises(JobFailed, match="the environment does not start"):
        surveyed(Place(kind="prefix", prefix=("false",)))


def test_the_vulkan_driver_is_that_of_the_jobs_gpu():
    devices = [
        ("0x10005", "CPU", "LLVM 15"),
        ("0x8086", "INTEGRATED_GPU", "Intel"),
        ("0x1002", "DISCRETE_GPU", "Mesa 25"),
    ]
    blocks = [
        f"GPU{index}:\n\tvendorID   = {vendor}\n\tdeviceType = PHYSICAL_DEVICE_TYPE_{kind}\n\tdriverInfo = {driver}\n"
        for index, (vendor, kind, driver) in enumerate(devices)
    ]
    assert vulkan_driver("".join(blocks), "amd") == "Mesa 25"
    assert vulkan_driver("".join(blocks), None) == "Intel + Mesa 25"
    assert vulkan_driver(blocks[0], None) == "LLVM 15"
