"""Shared memory, and environments that bring settings or libraries of their own. llama.cpp is the fake one."""

import os
from types import SimpleNamespace

import pytest

from gpubench_ops.doctor.state import check_access
from gpubench_ops.host import launchers
from gpubench_ops.host.privacy.keyed_hash import keyed_hash
from gpubench_ops.host.supervisor import supervise
from gpubench_ops.llama.build.toolchain import SPIRV_HEADERS, lacking_for_vulkan, with_our_tools
from gpubench_ops.llama.install import LlamaInstall
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.records import Environment, Place, Recipe, Source, Status
from gpubench_ops.runner.survey import survey
from gpubench_ops.suites.vram_sweep.runs import _why_not
from tests import fake_llama
from tests.llama.tiny_source import write_tree
from tests.llama_jobs import SMALL_GDN, IdleGpu, outcomes, run_suite, set_gpus


@pytest.fixture
def on_an_apu(tmp_path, gdn_model, monkeypatch):
    """It has room for 1,000 MiB. Returns a suite's result, and the command lines that were launched."""
    apu = IdleGpu()
    apu.shares_host_memory, apu.room_mib = True, lambda: 1000
    set_gpus(monkeypatch, apu)
    programs = fake_llama.install(tmp_path / "bin")

    def run(suite, **settings):
        result = run_suite(suite, programs, gdn_model, tmp_path, backend="vulkan", **settings)
        return result, " ".join(word for run in result.runs for word in run.command)

    return run


def test_a_sweep_launches_nothing_that_the_host_cannot_hold(on_an_apu):
    result, launched = on_an_apu("llama_memory", contexts=[512, 2**20], sweep_ubatches=[], kv_types=[])
    assert result.status is Status.OK and "has room for 970" in result.measurements[1].reason
    assert "512" in launched and str(2**20) not in launched


def test_nor_does_a_deep_test_or_a_server(on_an_apu):
    result, launched = on_an_apu("gdn", **SMALL_GDN | {"depths": [0, 2**20]})
    speeds = outcomes(result, "tokens_per_s")
    assert (speeds["pp8", 512], speeds[f"pp8 @ d{2**20}", 512]) == (1000, Status.OUT_OF_MEMORY)
    assert str(2**20) not in launched
    result, launched = on_an_apu("server", first_turns=[2**20])
    assert (result.status, launched) == (Status.OUT_OF_MEMORY, "")


def test_a_batch_sweep_goes_by_its_smaller_batches():
    done = {size: SimpleNamespace(status=Status.OK, mib=100 + 10 * size) for size in (8, 16)}
    assert _why_not(32, done, 500) is None and "about 740 MiB" in _why_not(64, done, 500)
    done[32] = SimpleNamespace(status=Status.OUT_OF_MEMORY, mib=None)
    assert _why_not(33, done, 500) and not _why_not(24, done, 500) and not _why_not(64, done, None)


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("", -9),
        ("", 137),
        ("radv/amdgpu: Not enough memory for command submission.\nvk::DeviceLostError", 134),
    ],
)
def test_being_killed_and_radvs_refusal_are_bounds(text, code):
    assert classify(text, code)[0] is Status.OUT_OF_MEMORY


def test_managed_memory_is_unknown(tmp_path, gdn_model, monkeypatch):
    set_gpus(monkeypatch, IdleGpu(vendor="nvidia"))
    monkeypatch.setenv("GGML_CUDA_ENABLE_UNIFIED_MEMORY", "0")
    programs = fake_llama.install(tmp_path / "bin", devices="CUDA0=Fake GPU")
    result = run_suite("llama_memory", programs, gdn_model, tmp_path, backend="cuda", contexts=[512])
    assert result.measurements[0].value is None and "UNIFIED_MEMORY" in result.measurements[0].reason


def test_the_survey_finds_rocm_7_14_and_llamas_own_config(tmp_path):
    write_tree(tmp_path / "rocm", {"core-7.14/.info/version": "7.14.0\n"})
    write_tree(tmp_path / "config", {"llama.cpp/config.ini": "[*]\n; a = b\nthreads = 3\napi-key = hunter2"})
    place = Place(
        variables={"ROCM_PATH": str(tmp_path / "rocm"), "XDG_CONFIG_HOME": str(tmp_path / "config")}
    )
    with supervise(place, None, whole_host=False) as supervisor:
        fields = survey(supervisor, Environment(name="rocm", backend="hip", place=place))
    assert (fields["driver"], fields["llama_settings"]) == (
        "ROCm 7.14.0",
        f"threads=3 api-key={keyed_hash('hunter2')}",
    )


def test_a_builds_own_libraries_come_before_another_llamas(tmp_path):
    built, place = fake_llama.install(tmp_path / "built"), Place(variables={"LD_LIBRARY_PATH": "/other"})
    with supervise(place, None, whole_host=False) as supervisor:
        LlamaInstall(supervisor, Environment(name="here", place=place), built, circumstances=None)
        assert supervisor.ask(["printenv", "LD_LIBRARY_PATH"], "path").stdout == f"{built}:/other\n"


@pytest.mark.parametrize(
    ("security", "has_user"), [("[name=seccomp]", True), ("[name=seccomp name=rootless]", False)]
)
def test_docker_builds_and_runs_as_this_user(monkeypatch, security, has_user):
    monkeypatch.setattr(launchers, "ask_engine", lambda *words: security)
    launchers._is_rootless.cache_clear()
    for place in (Place(kind="docker", image="i"), with_our_tools(Place(kind="docker", container="c"))):
        assert (f"{os.getuid()}:{os.getgid()}" in launchers.launcher_for(place).entry("M", ())) == has_user
    launchers._is_rootless.cache_clear()


def test_an_old_glslc_and_missing_headers_are_seen(tmp_path):
    refuses = "grep -q matrix2 && echo \"error: '#extension' : extension not supported\""
    tools = write_tree(tmp_path / "sdk/bin", {"glslc": f"#!/bin/sh\n{refuses}\n"})
    (tools / "glslc").chmod(0o755)
    place = Place(variables={"VULKAN_SDK": str(tools.parent), "CXX": "c++ -nostdinc"})
    with supervise(place, None, whole_host=False) as supervisor:
        recipe = Recipe(source=Source(path=tmp_path))
        assert lacking_for_vulkan(supervisor, recipe) == ["GL_NV_cooperative_matrix2", SPIRV_HEADERS]
        write_tree(tools.parent / "include", {"spirv/unified1/spirv.hpp": ""})
        assert lacking_for_vulkan(supervisor, recipe) == ["GL_NV_cooperative_matrix2"]


def test_a_render_node_that_only_a_login_lends_is_a_warning(tmp_path, monkeypatch):
    (node := tmp_path / "renderD128").touch()
    node.chmod(0o660)
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    assert list(check_access("GPU", [node])) == []
    monkeypatch.setattr(os, "getgid", lambda: 54321)
    monkeypatch.setattr(os, "getgroups", list)
    (check,) = check_access("GPU", [node, tmp_path / "kfd"])
    assert check.state == "warning" and "usermod" in check.fix
