import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from gpubench_ops.cli.main import main
from gpubench_ops.records import Purpose
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.warehouse.results import read_results
from tests import fake_llama, made
from tests.fake_machine import machine  # noqa: F401
from tests.llama.gguf_models import write_model
from tests.llama_jobs import IdleGpu, set_gpus

CONFIG = """\
sources:
  upstream: {git: repository}
hosts:
  box:
    gpus: {gpu0: {}}
    models: models
    environments:
      radv: {backend: vulkan, bin_dir: radv}
      amdvlk: {backend: vulkan, bin_dir: amdvlk, source: upstream, variables: {VULKAN_SDK: /unused}}
suites:
  load_time: {repeats: 1, states: warm}
"""


@pytest.fixture
def run(tmp_path, gdn_model, monkeypatch, capsys):
    set_gpus(monkeypatch)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "gpubench.yaml").write_text(CONFIG)
    (tmp_path / "models").mkdir()
    shutil.copy(gdn_model, tmp_path / "models/qwen.gguf")
    for name in ("radv", "amdvlk"):
        fake_llama.install(tmp_path / name)

    def command(words="", *, code=0):
        assert main(["run", *shlex.split(words), "--json"]) == code
        return json.loads(capsys.readouterr().out)

    return command


def jobs(document):
    return sorted(result["job"] for result in document["results"])


def purposes():
    with open_warehouse().reading() as session:
        return {stored.result.job.purpose for stored in read_results(session)}


def test_a_night_is_stored_and_reported(run, warehouse):
    document = run()
    assert jobs(document) == ["load_time / amdvlk / qwen", "load_time / radv / qwen"]
    assert purposes() == {Purpose.NIGHTLY}
    assert "| qwen  | radv" in Path(document["report"]).read_text()


def test_one_broken_environment_stops_no_other_yet_the_run_fails(run, tmp_path):
    shutil.rmtree(tmp_path / "radv")
    statuses = {result["job"].split(" / ")[1]: result["status"] for result in run(code=1)["results"]}
    assert statuses == {"radv": "environment_error", "amdvlk": "ok"}


def test_a_run_that_could_not_measure_what_was_named_is_no_pass(run, tmp_path, monkeypatch):
    assert "the suite command has no case" in Path(run("command", code=3)["report"]).read_text()
    (tmp_path / "gpubench.yaml").write_text(
        CONFIG.replace("    models:", "    idle_wait_minutes: 0\n    models:")
    )
    set_gpus(monkeypatch, IdleGpu(used=8000))
    assert [result["status"] for result in run("--env radv", code=3)["results"]] == ["deferred"]


def test_a_known_failure_fails_the_night_until_its_alert_is_muted(machine):  # noqa: F811
    machine.run_night(made.night(0))
    machine.set_driver("radv", "Mesa 25.1", fault="out_of_memory")
    machine.write_config(alerts={"control": False, "confirm_minutes": 0})
    assert [machine.run_night(made.night(number)).red for number in range(1, 5)][-1] is False
    assert main(["run"]) == 1
    assert main(["alerts", "mute", "1", "--until", "2101-01-01"]) == main(["run"]) == 0


def test_a_choice_makes_a_manual_run(run, tmp_path):
    write_model("grouped", tmp_path / "models")
    other = write_model("grouped", tmp_path).rename(tmp_path / "other [1].gguf")
    assert jobs(run("--env RADV --model 'q*'")) == ["load_time / radv / qwen"]
    chosen = run(f"--env radv --model qwen --model '{other}'")
    assert jobs(chosen) == ["load_time / radv / other [1]", "load_time / radv / qwen"]
    assert purposes() == {Purpose.MANUAL}


@pytest.mark.parametrize("words", ["--env radv", "--env radv --model models"])
def test_an_unreadable_model_costs_the_others_nothing(run, tmp_path, words):
    (tmp_path / "models/junk.gguf").write_text("<html>404</html>")
    document = run(words)
    assert jobs(document) == ["load_time / radv / qwen"]
    assert "junk.gguf" in (tmp_path / document["report"]).read_text()


def test_out_writes_files_and_no_warehouse(run, tmp_path, home):
    document = run("--env radv --out here")
    assert document["report"] == str(tmp_path / "here/report.md")
    assert (tmp_path / "here" / document["results"][0]["id"] / "result.json").exists()
    assert not (home / "warehouse.db").exists()


def test_bin_dir_with_env_replaces_that_environments_programs(run, tmp_path):
    fake_llama.install(tmp_path / "mine", build="fedcba9")
    (result,) = run("--env amdvlk --bin-dir mine")["results"]
    assert (result["job"], result["fingerprint"]["build"]) == ("load_time / amdvlk / qwen", "fedcba9")


def test_bin_dir_needs_no_config_and_takes_the_gpu_that_fits(run, tmp_path, monkeypatch):
    (tmp_path / "gpubench.yaml").unlink()
    set_gpus(monkeypatch, IdleGpu("Radeon 780M"), IdleGpu("RTX 5060", "nvidia", "0000:02:00.0"))
    fake_llama.install(tmp_path / "cuda", devices="CUDA0=RTX 5060")
    (result,) = run("load_time --bin-dir cuda --model models/qwen.gguf")["results"]
    assert (result["job"], result["fingerprint"]["gpu_name"]) == ("load_time / local / qwen", "RTX 5060")
    assert "give --model" in run("--bin-dir cuda", code=2)["error"]
    assert "gpubench init" in run(code=2)["error"]


def test_ref_builds_that_commit(run, tmp_path):
    repository = tmp_path / "repository"
    fake_llama.install(repository / "programs", load_s=7)
    (repository / "tools/completion").mkdir(parents=True)
    (repository / "tools/completion/main.cpp").touch()
    (repository / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.14)\nproject(fake NONE)\n"
        "file(COPY programs/ DESTINATION bin)\nadd_custom_target(llama-bench)\nadd_custom_target(llama-completion)\n"
    )
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (
        "init -q -b main",
        "add .",
        "commit -qm first",
        "tag b1",
        "commit -qm second --allow-empty",
    ):
        subprocess.run([*git, *words.split()], check=True)
    built, measured = run("--ref b1")["results"]
    assert (built["job"], measured["job"]) == ("build / amdvlk / llama.cpp", "load_time / amdvlk / qwen")
    assert (
        measured["fingerprint"]["build"]
        == subprocess.check_output([*git, "rev-parse", "b1"], text=True).strip()
    )
    assert [m["value"] for m in measured["measurements"] if m["metric"] == "load_s"] == [7]
    assert {result["status"] for result in run("--ref nowhere", code=1)["results"]} == {"build_failed"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gnd", "there is no suite 'gnd'; did you mean 'gdn'?"),
        ("--env ravd", "no environment 'ravd'; did you mean 'radv'?"),
        ("--model qwem", "did you mean 'qwen'?"),
        ("--model gone.gguf", "gone.gguf"),
        ("--model ./radv", "holds no GGUF language model"),
        ("--bin-dir models", "holds no llama-bench"),
        ("--ref 'a b'", "not a branch, tag, commit or pr/NUMBER"),
        ("--ref main --env radv", "no environment 'radv' with a git `source`"),
        ("--model qwen --model qwem", "did you mean 'qwen'?"),
        ("load_time --prompts 8", "--prompts is for the suite gdn"),
        ("load_time command --env radv", "the suite command has no job"),
        ("output --repeats 2", "--repeats is not used by output"),
        ("--host bx", "did you mean 'box'?"),
        ("--config gone.yaml", "gone.yaml"),
    ],
)
def test_bad_usage(run, words, message):
    assert message in run(words, code=2)["error"]
