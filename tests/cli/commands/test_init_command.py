import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpubench_ops.cli.main import main
from gpubench_ops.config import load_config
from gpubench_ops.night import inventory
from gpubench_ops.night.inventory import Container
from gpubench_ops.starter_config import Found, starter_config
from tests import fake_llama
from tests.llama_jobs import IdleGpu, set_gpus

PODMAN = """#!/bin/sh
case "$*" in
  *distrobox*) echo "llama-rocm-7rc example.invalid/toolboxes:rocm-7rc" ;;
  *) echo "llama-rocm-7rc example.invalid/toolboxes:rocm-7rc"; echo "llama-vulkan-radv example.invalid/rocm/all"
     echo "shipping fedora-toolbox:42" ;;
esac
"""


@pytest.fixture
def programs(tmp_path, monkeypatch):
    """A machine with no GPU, container, model or llama.cpp. What is put in this folder is on its PATH."""
    set_gpus(monkeypatch)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/env").symlink_to(shutil.which("env"))
    monkeypatch.setenv("PATH", os.fspath(tmp_path / "bin"))
    monkeypatch.setattr(inventory, "_MODEL_FOLDERS", ("models",))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "bin"


def init():
    assert main(["init"]) == 0
    (host,) = load_config().hosts.values()
    return host


def test_a_bare_machine_gets_a_valid_config_that_builds_for_the_cpu(programs):
    host = init()
    assert (host.gpus, host.models) == ({}, ())
    assert [(e.backend, e.builds) for e in host.environments.values()] == [("cpu", True)]


def test_gpus_toolboxes_models_and_programs_are_found(programs, tmp_path, gdn_model, monkeypatch):
    set_gpus(monkeypatch, IdleGpu("Radeon 780M", total=512), IdleGpu("RTX 5060", "nvidia", "0000:02:00.0"))
    (programs / "podman").write_text(PODMAN)
    (programs / "podman").chmod(0o755)
    fake_llama.install(programs, devices="CUDA0=RTX 5060")
    (tmp_path / "models").mkdir()
    shutil.copy(gdn_model, tmp_path / "models")
    host = init()
    assert [gpu.device for gpu in host.gpus.values()] == ["0000:01:00.0", "0000:02:00.0"]
    assert host.models == (tmp_path / "models",)
    assert {
        name: (e.kind, e.backend, *e.gpu, e.container or e.bin_dir) for name, e in host.environments.items()
    } == {
        "rocm-7rc": ("distrobox", "hip", "gpu0", "llama-rocm-7rc"),
        "vulkan-radv": ("toolbox", "vulkan", "gpu1", "llama-vulkan-radv"),
        "local": ("host", "cuda", "gpu1", str(programs)),
    }
    assert "#   container: shipping" in Path("gpubench.yaml").read_text()


def test_an_existing_file_is_replaced_only_with_force(programs, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("mine")
    assert main(["init", "--config", "mine.yaml"]) == 2
    assert "--force" in capsys.readouterr().err
    assert (tmp_path / "mine.yaml").read_text() == "mine"
    assert main(["init", "--config", "mine.yaml", "--force", "--json"]) == 0
    assert load_config(json.loads(capsys.readouterr().out)["config"]).suites.keys() == {
        "load_time",
        "gdn",
        "output",
        "server",
    }


NAMES = st.text("a-_.: #'\"\\é\n{", min_size=1, max_size=5) | st.sampled_from(
    ["null", "local", "llama-a", "a-2", "a" * 90]
)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])
@given(
    containers=st.dictionaries(NAMES, st.sampled_from([None, "vulkan", "hip", "cuda"]), max_size=4),
    folder=NAMES,
    gpus=st.integers(0, 2),
    backend=st.sampled_from(["cpu", "cuda"]),
)
def test_whatever_is_found_the_config_is_valid_and_keeps_its_names(
    tmp_path, containers, folder, gpus, backend
):
    devices = [IdleGpu(folder, address=f"0000:0{number}:00.0") for number in range(gpus)]
    boxes = [Container(name, "toolbox", kind) for name, kind in containers.items()]
    (tmp_path / "c.yaml").write_text(
        starter_config(Found(devices, boxes, [Path("/", folder)], None, backend))
    )
    (host,) = load_config(tmp_path / "c.yaml").hosts.values()
    assert host.models == (Path("/", folder),)
    assert {e.container for e in host.environments.values()} - {None} == {b.name for b in boxes if b.backend}
