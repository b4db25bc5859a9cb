"""A budget that the user set fails `run` and `check`. The workloads are real processes that hold real memory."""

import shlex
import sys

import pytest

from gpubench_ops.cli.main import main
from tests.fake_machine import machine  # noqa: F401

HOLD = f"{shlex.quote(sys.executable)} -SIc 'import sys, time; x = b\"x\" * (int(sys.argv[1]) << 20); time.sleep(.3)'"


@pytest.fixture
def configure(machine):  # noqa: F811
    machine.environments = {"cpu": {"backend": "cpu"}}
    return lambda **suites: machine.write_config(suites=suites)


def int8(**budgets):
    commands = {"f32_command": f"{HOLD} 100", "int8_command": f"{HOLD} 40"}
    return {"repeats": 1, "workloads": {"mine": commands}, "budgets": budgets}


def test_a_missed_budget_fails_until_it_is_met_again(configure, tmp_path, capsys):
    configure(quantization=int8(int8_mib=30))
    assert main(["run", "--out", str(tmp_path / "out")]) == 1
    said = capsys.readouterr()
    assert said.out.index("## Budgets missed") < said.out.index("UNMET") and "2,952" not in said.out
    assert "over budget" in said.err
    assert (main(["run"]), main(["check"])) == (1, 1)
    configure(quantization=int8(int8_mib=90))
    assert (main(["run"]), main(["check"])) == (0, 0)


def test_a_budget_with_no_value_to_hold_is_no_pass(configure, tmp_path, capsys):
    configure(quantization=int8(steady_mib=10))
    assert main(["run", "--out", str(tmp_path / "out")]) == 3
    assert "has a budget, but no value (the command has no {inferences}" in capsys.readouterr().out


@pytest.mark.parametrize(("min_batch", "code"), [(60, 0), (110, 1)])
def test_the_largest_safe_batch_has_a_budget(configure, tmp_path, capsys, min_batch, code):
    workload = {"command": f"{HOLD} {{batch_size}}", "batch_sizes": [30, 60, 90, 120], "min_batch": min_batch}
    configure(vram_sweep={"budgets_mib": [100], "workloads": {"mine": workload}})
    assert main(["run", "--out", str(tmp_path / "out")]) == code
    assert ("outside its budget (at least 110)" in capsys.readouterr().out) == bool(code)


def test_a_speed_fails_on_its_first_miss_before_any_alert(machine, capsys):  # noqa: F811
    machine.write_config(alerts={"budgets": [{"metric": "tokens_per_s", "tests": ["pp*"], "at_least": 1100}]})
    assert main(["run"]) == 1
    capsys.readouterr()
    assert main(["check"]) == 1
    said = capsys.readouterr().out
    assert "No open alerts" in said and said.count("outside its budget (at least 1,100)") == 1


@pytest.mark.parametrize("option", ["--flag fa=0", "--depths 512", "--bin-dir"])
def test_llama_cpps_options_are_refused_for_another_suite(configure, machine, capsys, option):  # noqa: F811
    configure(quantization=int8())
    words = [option, str(machine.folder / "own"), "--env", "cpu"] if option == "--bin-dir" else option.split()
    assert main(["run", "quantization", *words]) == 2
    assert f"{words[0]} is for " in capsys.readouterr().err
