"""Plants secrets in a config, has programs print them, and looks wherever gpubench writes or sends."""

import os
import signal
import subprocess
import sys
import tarfile
import time

import pytest
import yaml

from gpubench_ops.cli.main import main
from gpubench_ops.errors import JobFailed
from gpubench_ops.experiments.stored_jobs import job_of
from gpubench_ops.night.spool import load_spool, spool_folder
from gpubench_ops.records import utc_now
from gpubench_ops.runner.measuring import measure
from gpubench_ops.warehouse import open_warehouse
from tests.fake_machine import machine, stored_results  # noqa: F401
from tests.privacy.searching import in_files, in_rows, in_text
from tests.suites.command.test_projects import RATE, project  # noqa: F401

VARIABLES = {
    "GITHUB_PAT": "ghp_canary1",
    "DB_PASS": "canary 2$<",
    "AUTHORIZATION": "Bearer canary3",
    "X": "canary4",
}


def tool(folder, name, text):
    (path := folder / name).write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_no_secret_leaves_the_config(machine, home, tmp_path, webhook, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setenv("INHERITED_TOKEN", "canary5")
    login = tool(tmp_path, "login", 'env; echo "$INHERITED_TOKEN"; echo "refused: $* $DB_PASS"; exit 1')
    wrapper = tool(tmp_path, "wrapper", 'shift 2; exec "$@"')
    radv = machine.environments["radv"]
    radv["variables"] |= VARIABLES | {"GGML_VK_DISABLE_F16": "1", "MY_BATCH": "32"}
    radv |= {"kind": "prefix", "prefix": f"{wrapper} -p canary6", "refresh": f"{login} -p canary7"}
    machine.write_config(
        host={"before": f"{login} --pin canary8", "after": [str(login), "-p", "canary9"]},
        suites={
            "gdn": {"prompts": [8], "sweep_ubatches": [], "kernel_prompt": None, "repeats": 1},
            "command": {
                "benchmarks": {"mine": {"command": f"{login} -p canary10", "setup": "echo -p canary11"}}
            },
        },
        alerts={"routes": {"hook": {"url": f"json://{webhook.address}"}}},
        show_variables=["MY_*"],
    )
    (out := tmp_path / "out").mkdir()
    assert main(["run"]) == 1
    (failed, *_), (measured,) = stored_results("command"), stored_results()
    assert failed.detail.endswith("refused: -p *** ***") and failed.runs[-1].command == (str(login), "***")
    assert "GGML_VK_DISABLE_F16=1 GITHUB_PAT=***" in measured.fingerprint.variables
    assert "MY_BATCH=32" in measured.fingerprint.variables
    for command in ("check", "alerts", "plan --json", f"show {failed.id} --json", f"show {measured.id}"):
        assert main(command.split()) < 2
    for command in (
        "export --out {}/a.csv",
        "export --out {}/a.json",
        "report --out {}/site",
        "backup {}/a.db",
    ):
        assert main(command.format(out).split()) == 0
    tool(machine.folder / "own", "llama-bench", f"exec {login}")
    assert main(["doctor", "--self-test", "--bundle", str(tmp_path / "bundle.tar.gz")]) == 1
    with tarfile.open(tmp_path / "bundle.tar.gz") as bundle:
        bundle.extractall(out / "bundle", filter="data")
    assert webhook.received and in_text(f"{webhook.received} {capsys.readouterr()}") == []
    assert in_files(home, out, tmp_path / "locks") == {}


def test_a_killed_jobs_log_is_masked_before_it_is_loaded(tmp_path, home):
    slow = {"command": 'echo "it is $DB_PASS"; sleep 60'}
    environments = {"cpu": {"variables": VARIABLES}}
    document = {
        "hosts": {"box": {"environments": environments}},
        "suites": {"command": {"benchmarks": {"a": slow}}},
    }
    (config := tmp_path / "gpubench.yaml").write_text(yaml.safe_dump(document))
    with subprocess.Popen([sys.executable, "-m", "gpubench_ops", "run", "--config", config]) as run:
        while run.poll() is None and not any(log.read_text() for log in home.glob("spool/*/*.log")):
            time.sleep(0.05)
        os.kill(run.pid, signal.SIGKILL)
    (result,) = load_spool(open_warehouse())
    assert (home / "results" / result.id / result.runs[0].log).read_text() == "it is ***\n"
    assert in_files(home) == {}


def test_a_stored_job_runs_again_with_the_configs_secrets(project, home, tmp_path):  # noqa: F811
    check = tool(tmp_path, "check", 'echo "$*"; [ "$2" = "$(cat "$0.password")" ] && echo "rate: 5"')

    def configure(password):
        (tmp_path / "check.password").write_text(password)
        commands = dict.fromkeys(("build", "setup", "command"), f"{check} -p {password}")
        benchmark = {"source": "mine", "metrics": RATE, **commands}
        return project.configure(command={"repeats": 1, "benchmarks": {"a": benchmark}})

    configure("canary1")
    project.commit()
    project.night()
    (first,) = stored_results("command")
    assert first.fingerprint.build_options.startswith(f"{check} ***")
    with open_warehouse().reading() as session:
        again = measure(job_of(session, configure("canary2"), first.id), spool_folder())
        assert (first.status, again.status, again.measurements[0].value) == ("ok", "ok", 5)
        with pytest.raises(JobFailed, match=r"no longer has suites\.command\.benchmarks\.a"):
            job_of(session, project.configure(command={}), first.id)
    assert in_files(home) == in_rows(open_warehouse()) == {}


def test_cmakes_options_are_held_to_the_same_list(machine, home):  # noqa: F811
    machine.commit(utc_now())
    machine.add_environment("radv", builds=True, cmake={"LICENCE": "canary1", "GGML_X": "2", "MINE": "OFF"})
    machine.write_config()
    assert main(["run"]) == 0
    options = stored_results()[0].fingerprint.build_options
    assert "GGML_X=2 LICENCE=***" in options and "MINE=OFF" in options
    assert in_rows(open_warehouse()) == in_files(home / "results", home / "reports") == {}
