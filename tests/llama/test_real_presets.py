"""Presets against llama.cpp itself, from a tree of 2024 to current source."""

import json
import shlex
import socket
import subprocess
import time
from contextlib import suppress

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.llama.logs.facts import offloaded_layers
from gpubench_ops.records import Status
from gpubench_ops.runner.measuring import measure
from tests.llama.gguf_models import write_model
from tests.llama_jobs import job_for, set_gpus
from tests.tools import RPC_SERVER
from tests.warehouse_fixtures import free_port

pytestmark = pytest.mark.llama


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    set_gpus(monkeypatch)
    monkeypatch.chdir(tmp_path)
    model = write_model("grouped", tmp_path)

    def run(bin_dir, *flags, suites=("gdn", "load_time")):
        options = [word for flag in ("t=1", *flags) for word in ("--flag", flag)]
        options += ["--prompts", "16", "--generations", "2"] * ("gdn" in suites)
        options += ["--repeats", "1", "--out", "out", "--json"]
        main(["run", *suites, "--bin-dir", str(bin_dir), "--model", str(model), *options])
        return json.loads(capsys.readouterr().out)["results"]

    return run


def outcomes(results):
    return {(result["status"], result["detail"]) for result in results}


@pytest.mark.parametrize("build", ["2024", "5649", "7423", "9222", "current"])
def test_every_build_runs_under_a_preset(llama_builds, run, build):
    results = run(llama_builds[build], "ctk=f16,q8_0", "fa=0", "b=256", "nkvo", "sm=row", "mmap=1")
    assert (len(results), outcomes(results)) == (4, {("ok", None)})


@pytest.mark.parametrize("build", ["9222", "current"])
def test_newer_flags_are_spelled_for_both_programs(llama_builds, run, build):
    flags = ["ncmoe=1", "ot=ffn_up=CPU;ffn_down=CPU", "ts=3/1", "fit-target=512", "poll=0", "swa-full"]
    assert outcomes(run(llama_builds[build], *flags)) == {("ok", None)}


def test_a_build_from_before_a_flag_is_unsupported(llama_builds, run):
    assert {status for status, _ in outcomes(run(llama_builds["5649"], "ncmoe=1"))} == {"unsupported"}


@pytest.mark.parametrize("added", ["-fa 0", "-ctk q8_0"])
def test_a_wrapper_that_adds_a_flag_is_caught(llama_builds, run, tmp_path, added):
    (wrappers := tmp_path / "wrappers").mkdir()
    for name in ("llama-bench", "llama-completion"):
        (wrappers / name).write_text(f'#!/bin/sh\nexec {llama_builds["9222"] / name} "$@" {added}\n')
        (wrappers / name).chmod(0o755)
    results = run(wrappers)
    assert [result["status"] for result in results] == ["environment_error"] * 2
    assert all("llama.cpp reports" in result["detail"] for result in results)


def started(command, port, log):
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    while server.poll() is None:
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", port)).close()
            break
        time.sleep(0.1)
    return server


def test_a_model_runs_on_an_rpc_server_and_fails_without_it(llama_builds, run, tmp_path):
    port, programs = free_port(), llama_builds["current"]
    with (tmp_path / "server.log").open("w") as log:
        server = started(
            [programs / RPC_SERVER, "--host", "127.0.0.1", "--port", str(port), "-t", "1"], port, log
        )
    try:
        assert outcomes(run(programs, f"rpc=127.0.0.1:{port}")) == {("ok", None)}
    finally:
        server.kill()
        server.wait()
    assert any(b"RPC0" in path.read_bytes() for path in tmp_path.glob("out/*/*warm-up.log"))
    results = run(programs, f"rpc=127.0.0.1:{port}")
    assert not any(m["value"] for result in results for m in result["measurements"])


@pytest.fixture
def rpc_device(llama_builds):
    """An RPC server is a device that llama.cpp offloads to, as it does to a GPU."""
    port = free_port()
    command = [llama_builds["current"] / RPC_SERVER, "--host", "127.0.0.1", "--port", str(port), "-t", "1"]
    with started(command, port, subprocess.DEVNULL) as server:
        yield f"127.0.0.1:{port}"
        server.kill()


def test_a_split_by_tensor_runs_on_the_devices_behind_it(llama_builds, run, rpc_device, tmp_path):
    results = run(llama_builds["current"], f"rpc={rpc_device}", "sm=tensor", suites=["load_time"])
    assert outcomes(results) == {("ok", None)}
    assert any(b"using device Meta(" in path.read_bytes() for path in tmp_path.glob("out/*/*.log"))


def test_a_draft_models_settings_are_not_held_against_the_main_one(llama_builds, rpc_device, tmp_path):
    model = write_model("grouped", tmp_path)
    job = job_for("server", llama_builds["current"], model, prompt=8, first_turns=(32,), threads=1)
    flags = {"rpc": rpc_device, "md": str(model), "spec_type": "draft-simple", "ngld": 0}
    points = tuple(point for point in job.points if point.metric == "cache_reuse_pct")
    result = measure(job.replace(points=points, flags=flags), tmp_path / "out")
    assert result.status is Status.OK, result.detail
    (log,) = (path.read_text(errors="replace") for path in tmp_path.glob("out/*/*server*.log"))
    assert ("offloaded 0/4" in log, offloaded_layers(log)) == (True, (4, 4))
    assert result.facts["buffers"][0]["kv_mib"] > 0


def test_llama_server_starts_with_the_winners_command_line(llama_builds, run, tmp_path):
    run(llama_builds["9222"], "ctk=f16,q8_0", "ot=ffn_up=CPU;ffn_down=CPU", "nkvo", suites=["gdn"])
    line = next(
        line for line in (tmp_path / "out/report.md").read_text().splitlines() if "llama-server" in line
    )
    program, *arguments = shlex.split(line)
    port = free_port()
    with (tmp_path / "server.log").open("w") as log:
        where = ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", "256"]
        server = started([llama_builds["9222"] / program, *arguments, *where], port, log)
    is_up = server.poll() is None
    server.kill()
    server.wait()
    assert is_up, (tmp_path / "server.log").read_text(errors="replace")
