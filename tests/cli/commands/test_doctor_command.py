import json
import shutil
import subprocess

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.host.supervisor import supervise
from gpubench_ops.night.host_state import changing_host_state
from gpubench_ops.night.spool import spool_folder
from gpubench_ops.records import Place
from tests import fake_llama
from tests.llama_jobs import IdleGpu, set_gpus


@pytest.fixture
def doctor(tmp_path, gdn_model, monkeypatch, capsys):
    """Returns the checks that are not ok, as "state subject: finding; fix"."""
    set_gpus(monkeypatch, IdleGpu())
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    shutil.copy(gdn_model, tmp_path / "models")
    fake_llama.install(tmp_path / "bin")

    def examine(environment=None, host=None, **top):
        keys = {"backend": "vulkan", "bin_dir": "bin"} | (environment or {})
        box = {"gpus": {"gpu0": {}}, "models": ["models"], "environments": {"e": keys}} | (host or {})
        (tmp_path / "gpubench.yaml").write_text(json.dumps({"hosts": {"box": box}, **top}))
        code = main(["doctor", "--json"])
        document = json.loads(capsys.readouterr().out)
        examine.fine = {c["subject"]: c["finding"] for c in document["checks"] if c["state"] == "ok"}
        others = [c for c in document["checks"] if c["state"] != "ok"]
        assert all(check["fix"] for check in others)
        assert code == (not document["ok"]) == any(check["state"] == "problem" for check in others)
        return "\n".join("{state} {subject}: {finding}; {fix}".format(**check) for check in others)

    return examine


def script(path, body):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_a_sound_machine(doctor, warehouse, tmp_path, capsys):
    assert doctor() == ""
    assert doctor.fine["llama.cpp in e"] == f"{tmp_path / 'bin'}, build abc1234, on Vulkan0 (Fake GPU)"
    assert doctor.fine["night"] == "2 jobs"
    assert main(["doctor"]) == 0
    assert capsys.readouterr().out.endswith("Ready for a night. Problems: 0. Warnings: 0.\n")


@pytest.mark.llama
@pytest.mark.parametrize("build", ["5649", "current"])
def test_a_real_build_for_the_cpu_is_sound_but_is_no_cuda_build(doctor, llama_builds, build):
    programs = {"bin_dir": str(llama_builds[build])}
    assert doctor(programs | {"backend": "cpu"}) == ""
    assert "it sees no CUDA GPU" in doctor(programs | {"backend": "cuda"})


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"bin_dir": "models"}, "problem llama.cpp in e: no llama-bench in"),
        (
            {"variables": fake_llama.variables(fault="no_gpu")},
            "would run on the CPU; install a Vulkan driver",
        ),
        ({"variables": fake_llama.variables(devices="Vulkan0=llvmpipe")}, "it sees no Vulkan GPU"),
        (
            {"variables": fake_llama.variables(devices="Vulkan0=AMD a;Vulkan1=AMD b")},
            "set the environment's `device`",
        ),
        ({"device": "Vulkan3"}, "it has no Vulkan3; set `device` to one of: Vulkan0"),
        ({"kind": "prefix", "prefix": "false"}, "problem environment e: the environment does not start"),
        ({"python": "/nowhere/python"}, "problem Python in e: /nowhere/python"),
    ],
)
def test_a_broken_environment(doctor, environment, expected):
    assert expected in doctor(environment)


def test_a_container_that_is_not_there(doctor, tmp_path, monkeypatch):
    script(tmp_path / "engine/podman", "echo 'Error: no such container box' >&2; exit 125")
    monkeypatch.setenv("PATH", str(tmp_path / "engine"), prepend=":")
    assert "no such container box; install toolbox and create" in doctor(
        {"kind": "toolbox", "container": "box"}
    )


def test_a_model_that_the_environment_cannot_see(doctor, tmp_path):
    hiding = script(tmp_path / "hide", 'case "$*" in *.gguf*) mv models gone;; esac; exec "$@"')
    assert "cannot read 1 of 1 models" in doctor({"kind": "prefix", "prefix": hiding})


def test_torch_must_see_the_gpu(doctor, tmp_path):
    python = script(tmp_path / "python", "echo torch 2.9+cpu sees 0 GPU")
    assert "install torch's CUDA or ROCm build" in doctor({"python": python}, suites={"vram_sweep": {}})
    assert doctor({"python": python, "backend": "cpu"}, suites={"vram_sweep": {}}) == ""
    assert doctor({"python": python}, suites={"conv": {}}) == ""  # tracing uses no GPU
    assert "set `python` in an environment" in doctor(suites={"gdn": {}, "vram_sweep": {}})


@pytest.mark.parametrize("names_python", [False, True])
def test_torch_is_demanded_only_for_a_workload_that_uses_it(doctor, tmp_path, monkeypatch, names_python):
    python = script(tmp_path / "tools/python3", '[ "$1" = -V ] || { echo No module named torch; exit 1; }')
    monkeypatch.setenv("PATH", str(tmp_path / "tools"), prepend=":")
    environment = {"python": python} if names_python else {}
    commands = {
        "vram_sweep": {"workloads": {"mine": {"command": "train {batch_size}"}}},
        "quantization": {"workloads": {"mine": {"f32_command": "true", "int8_command": "true"}}},
    }
    assert doctor(environment, suites=commands) == ""
    for suite, settings in commands.items():
        mixed = {"environments": ["e"], "workloads": settings["workloads"] | {"built-in": {}}}
        assert "No module named torch; install torch" in doctor(environment, suites={suite: mixed})


def test_only_the_programs_that_the_suites_run_are_demanded(doctor, tmp_path):
    (tmp_path / "bin/llama-completion").unlink()
    assert doctor(suites={"gdn": {}}) == ""
    assert "no llama-completion or llama-cli" in doctor(suites={"gdn": {}, "load_time": {}})


def test_gpus_that_are_absent_busy_or_silent(doctor, monkeypatch):
    absent = doctor(host={"gpus": {"gpu0": {"device": "0000:09:00.0"}}})
    assert "problem GPU gpu0: GPU 0000:09:00.0 is not there; found: 0000:01:00.0" in absent
    set_gpus(monkeypatch, IdleGpu(used=4000))
    assert doctor().startswith("warning GPU gpu0: is not idle")
    set_gpus(monkeypatch)
    assert doctor().startswith("warning GPU gpu0: no NVIDIA or AMD GPU answers")


def test_models_that_are_absent_cut_or_lack_a_shard(doctor, tmp_path, gdn_model):
    assert "problem night: this host has no job" in doctor(host={"models": []})
    (tmp_path / "models/cut.gguf").write_bytes(gdn_model.read_bytes()[:-100])
    shutil.copy(gdn_model, tmp_path / "models/big-00001-of-00002.gguf")
    found = doctor(host={"models": ["models", "gone", "bin"]})
    for expected in ("cut.gguf", "big-00002-of-00002.gguf", "gone: is not there", "bin: holds no GGUF"):
        assert expected in found


def test_sources(doctor, tmp_path):
    git = ["git", "-C", tmp_path / "bin", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in ("init -q -b main", "commit -qm first --allow-empty"):
        subprocess.run([*git, *words.split()], check=True)

    def with_source(**source):
        return doctor({"source": "s"}, sources={"s": source})

    assert with_source(git="bin", ref="main") == ""
    assert "has no refs/pull/1/head" in with_source(git="bin", ref="pr/1")
    assert "problem source s: git ls-remote" in with_source(git="gone")
    assert "has no CMakeLists.txt" in with_source(path="bin")
    assert "No such file" in with_source(archive="gone.tar.gz")


def test_a_toolchain_names_what_it_lacks(doctor, tmp_path):
    (tmp_path / "CMakeLists.txt").touch()
    tools = tmp_path / "tools"
    script(tools / "c++", "echo g++ 14.1")
    for name in ("sh", "grep"):
        (tools / name).symlink_to(shutil.which(name))

    def building():
        keys = {"source": "s", "bin_dir": None, "build_in": {"variables": {"PATH": str(tools), "CXX": "c++"}}}
        return doctor(keys, sources={"s": {"path": "."}})

    assert "has no glslc (for vulkan); Install" in building()
    for name in ("glslc", "ccache"):
        script(tools / name, f"echo {name} 1.0")
    assert building() == ""
    (tools / "c++").unlink()
    assert "has no C++ compiler" in building()


def test_what_gpubench_keeps(doctor, home, tmp_path):
    (spool_folder() / "one").mkdir()
    (spool_folder() / "one/result.json").touch()
    (home / "expectations").mkdir()
    (home / "expectations/measurements.yaml").write_text("expectation: []")
    with changing_host_state("box") as state:
        state.stopped = "GPU gpu0 did not recover"
    found = doctor(warehouse=f"sqlite:///{tmp_path}/gone/warehouse.db")
    for expected in (
        "problem warehouse",
        "warning spool: 1 waiting",
        "measurements.yaml",
        "problem host: GPU gpu0 did not",
    ):
        assert expected in found


def test_a_running_job_is_neither_waited_for_nor_disturbed(doctor):
    with supervise(Place(), IdleGpu(), whole_host=False):
        assert doctor().startswith("warning environment e: not checked, since a job is running")


def test_the_self_test_sees_what_real_llama_allocates(tmp_path, llama_builds, monkeypatch, capsys):
    environments = {"real": {"bin_dir": str(llama_builds["current"])}}
    environments["fake"] = {"bin_dir": str(fake_llama.install(tmp_path / "fake", devices="", sleep_s=0.2))}
    (tmp_path / "own.yaml").write_text(json.dumps({"hosts": {"box": {"environments": environments}}}))
    bundle = ["--bundle", str(tmp_path / "b.tar.gz")]
    main(["doctor", "--config", str(tmp_path / "own.yaml"), "--self-test", "--json", *bundle])
    checks = {check["subject"]: check for check in json.loads(capsys.readouterr().out)["checks"]}
    assert checks["self-test in real"]["state"] == "ok", checks["self-test in real"]
    assert checks["self-test in fake"]["state"] == "problem"  # it allocates nothing
    assert main(["doctor", "--config", str(tmp_path / "own.yaml"), *bundle]) == 2
