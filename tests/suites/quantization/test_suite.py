import sys
from datetime import date

import pytest
from pydantic import ValidationError

from gpubench_ops.records import Environment, Job, Status
from gpubench_ops.runner.measuring import measure
from gpubench_ops.suites.quantization.suite import BOTH, SUITE, QuantizationFacts, QuantizationSettings

pytestmark = pytest.mark.jobs

HERE = Environment(name="here", python=sys.executable)
LEAKY_MODEL = """
import torch
kept = []

def build():
    model = torch.nn.Linear(512, 512)
    model.register_forward_hook(lambda *_: kept.append(torch.ones(10 * 2**20, dtype=torch.uint8)))
    return model, {"input": torch.randn(4, 512)}
"""
SERVER = """
import json, sys, time
mib, leak_mib, inferences = map(int, sys.argv[1:4])
held = [b"x" * (size * 2**20) for size in [mib] + [leak_mib] * inferences]
if sys.argv[4:]:
    report = {"weights_mib": mib, "latencies_ms": [2, 4], "output": [30, 40 + (mib < 50)]}
    json.dump(report, open(sys.argv[4], "w"))
time.sleep(0.3)
"""


def checked(tmp_path, workload, **settings):
    settings = QuantizationSettings(workloads={"mine": workload}, **settings)
    (case,) = SUITE.plan(settings, HERE, [])
    job = Job(
        suite=SUITE.name,
        purpose="manual",
        night=date(2026, 1, 1),
        host="box",
        environment=HERE,
        model=case.model,
        points=case.points,
        settings=settings.model_dump(mode="json"),
    )
    result = measure(job, tmp_path / "results")
    return result, {(one.test, one.metric): one for one in result.measurements}


def commands(tmp_path, f32, int8):
    (tmp_path / "serve.py").write_text(SERVER)
    start = f"'{sys.executable}' serve.py"
    return {"f32_command": f"{start} {f32}", "int8_command": f"{start} {int8}", "folder": tmp_path}


def test_the_built_in_model_meets_every_default_budget(tmp_path):
    pytest.importorskip("torch")
    result, figures = checked(tmp_path, {}, inferences=3)
    assert result.status is Status.OK, result.detail
    assert 3.8 < figures[BOTH, "weights_reduction"].value < 4
    assert 0.1 < figures[BOTH, "output_error_pct"].value < 3
    assert figures["int8", "net_ram_mib"].value < figures["f32", "net_ram_mib"].value - 30
    assert not any({"over_budget", "budget_configured"} & set(one.marks) for one in figures.values())
    facts = QuantizationFacts.of(result)
    assert (len(facts.budgets), facts.reference_f32_mib) == (3, 2952)


def test_a_leak_in_a_users_model_is_caught_even_if_its_module_shares_a_name_with_ours(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "tft.py").write_text(LEAKY_MODEL)
    _, figures = checked(tmp_path, {"model": "tft:build", "folder": tmp_path}, budgets={"steady_mib": 60})
    growth = figures["int8", "ram_growth_mib"]
    assert growth.value == pytest.approx(100, abs=5)
    assert growth.marks == ("over_budget", "budget_configured")


def test_two_commands_with_reports(tmp_path):
    workload = commands(tmp_path, "100 0 {inferences} {report}", "20 10 {inferences} {report}")
    result, figures = checked(tmp_path, workload)
    assert result.status is Status.OK
    assert (figures[BOTH, "weights_reduction"].value, figures[BOTH, "weights_reduction"].marks) == (5, ())
    assert figures[BOTH, "output_error_pct"].value == pytest.approx(2)
    assert figures["int8", "latency_ms"].value == 3
    assert figures["int8", "ram_growth_mib"].value == pytest.approx(100, abs=3)
    assert "over_budget" in figures["int8", "ram_growth_mib"].marks
    facts = QuantizationFacts.of(result)  # the built-in model's figures say nothing of this one
    assert ([budget.limit for budget in facts.budgets], facts.reference_f32_mib) == ([3.7, 50], None)


def test_two_plain_commands_give_memory_and_say_what_is_unknown(tmp_path):
    result, figures = checked(tmp_path, commands(tmp_path, "100 0 1", "20 0 1"), budgets={"int8_mib": 15})
    assert result.status is Status.OK
    assert figures["int8", "peak_ram_mib"].marks == ("over_budget", "budget_configured")
    assert figures[BOTH, "process_reduction"].value > 2
    assert figures["int8", "weights_mib"].value is None
    assert "{inferences}" in figures["int8", "ram_growth_mib"].reason


@pytest.mark.parametrize(
    ("int8", "status", "cause"),
    [
        ("echo '{\"weights_mib\": -1}' > {report}", Status.NO_RESULT, "weights_mib"),
        ("true {report}", Status.NO_RESULT, "No such file"),
        ("echo broken; exit 3", Status.CRASHED, "broken"),
    ],
)
def test_a_failed_int8_run_keeps_the_f32_figures(tmp_path, int8, status, cause):
    result, figures = checked(tmp_path, {**commands(tmp_path, "30 0 1", ""), "int8_command": int8})
    assert result.status is status
    assert cause in result.detail
    assert figures["f32", "peak_ram_mib"].value > 30
    assert figures[BOTH, "process_reduction"].value is None


@pytest.mark.parametrize(
    "workload",
    [{"f32_command": "a"}, {"model": "a.py"}, {"model": "a:b", "f32_command": "a", "int8_command": "b"}],
)
def test_a_workload_is_one_thing(workload):
    with pytest.raises(ValidationError):
        QuantizationSettings(workloads={"mine": workload})
