"""The suite in docs/adding-a-suite.md, added as one folder and with no edit elsewhere."""

import json
import re
import sys

import pytest

from gpubench_ops import discovery, suites
from gpubench_ops.cli.main import main
from gpubench_ops.doctor import examine
from gpubench_ops.runner.registry import all_metrics, all_suites
from tests import made
from tests.conftest import REPOSITORY
from tests.fake_machine import HOST, machine  # noqa: F401

EXAMPLE = re.search(r"(?s)```python\n(.*?)```", (REPOSITORY / "docs/adding-a-suite.md").read_text())[1]


@pytest.fixture
def lab(machine, tmp_path, monkeypatch):  # noqa: F811
    """A machine with the new suite, and a Python that can import anything but torch."""
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\ncase "$2" in *torch*) echo No module named torch; exit 1;; esac\n')
    python.chmod(0o755)
    machine.add_environment("radv", python=str(python))
    machine.suite_folder = tmp_path / "suites/start_up"
    machine.suite_folder.mkdir(parents=True)
    (machine.suite_folder / "__init__.py").touch()
    (machine.suite_folder / "suite.py").write_text(EXAMPLE)
    monkeypatch.setattr(suites, "__path__", [*suites.__path__, str(tmp_path / "suites")])
    forget_suites()
    yield machine
    forget_suites()


def forget_suites():
    discovery._names_in.cache_clear()
    all_suites.cache_clear()
    all_metrics.cache_clear()
    for name in [name for name in sys.modules if name.startswith("gpubench_ops.suites.start_up")]:
        del sys.modules[name]


def configured(lab):
    return lab.write_config(suites={"start_up": {"module": "json", "repeats": 2}})


def problems(config):
    return [
        f"{check.subject}: {check.finding}" for check in examine(config, HOST) if check.state == "problem"
    ]


def test_it_gets_a_report_with_its_numbers(lab, capsys):
    configured(lab)
    assert main(["run", "start_up", "--out", str(lab.folder / "out"), "--json"]) == 0
    (result,) = (r for r in json.loads(capsys.readouterr().out)["results"] if r["measurements"])
    (measured,) = result["measurements"]
    report = re.sub(" +", " ", (lab.folder / "out/report.md").read_text())
    assert "## start_up" in report
    assert f"| start_up / radv / json | import | import_s | {measured['value']:.3g} | s |" in report
    assert all_metrics()["import_s"].min_change == 0.05


def test_its_own_report_and_storing_step_are_found(lab):
    (lab.suite_folder / "report.py").write_text("def report(results, *_): return f'{len(results)} of my own'")
    (lab.suite_folder / "storing.py").write_text("def store(_, stored, folder): (folder / 'mine').touch()")
    configured(lab)
    summary = lab.run_night(made.night(0))
    assert "1 of my own" in summary.report.read_text() and not summary.red
    assert len(list(summary.report.parents[2].glob("results/*/mine"))) == 1


@pytest.mark.airflow
def test_it_gets_an_airflow_task_in_its_gpus_pool(lab, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(lab.folder / "airflow"))
    from gpubench_ops.airflow import nightly_dag

    configured(lab)
    task = nightly_dag().get_task("box.gpu0.start_up")
    assert (task.pool, task.partial_kwargs["suite"]) == ("gpubench.box.gpu0", "start_up")


@pytest.mark.parametrize(
    ("needs", "expected"),
    [
        ("torch=True", r"Python in radv: .*No module named torch"),
        ("programs=('llama-imatrix',)", r"llama.cpp in radv: no llama-imatrix in .*"),
        ("programs=('llama-bench',)", ""),
        ("", ""),
    ],
)
def test_doctor_checks_what_it_says_it_needs(lab, needs, expected):
    (lab.suite_folder / "suite.py").write_text(EXAMPLE.replace("Needs(torch=True)", f"Needs({needs})"))
    assert re.fullmatch(expected, "\n".join(problems(configured(lab))))
