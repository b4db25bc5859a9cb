"""Replay from the config to the alert. PyTorch is real, on the CPU; the nights that are judged are made up."""

import random
import sys

import pytest

from gpubench_ops.alerts.wording import body
from gpubench_ops.cli.main import main
from gpubench_ops.config import load_config
from gpubench_ops.night.cases import Catalogue
from gpubench_ops.records import Purpose, Status
from gpubench_ops.records.change import SeriesChange
from gpubench_ops.records.kernels import KernelFacts
from gpubench_ops.reports.answer import _checks, kernels_that_moved
from gpubench_ops.runner.measuring import measure
from gpubench_ops.suites.conv.replay import CONV_US, OFFERED
from gpubench_ops.suites.conv.report import report
from gpubench_ops.warehouse.results import StoredResult
from tests import made
from tests.alerts.histories import checked

pytestmark = pytest.mark.jobs

# The forward pass goes wrong in a way that its batch chooses.
FAULTS = """
import os, time, torch
real = torch.convolution
def convolution(x, *others):
    y = real(x, *others)
    if len(x) == 2: y[0, 0, 0, 0] += 1
    if len(x) == 3: os.abort()
    if len(x) == 4: torch.empty(2**60, dtype=torch.int8)
    if len(x) == 5: raise RuntimeError("GET was unable to find an engine to execute this computation")
    if len(x) == 6: time.sleep(600)
    return y
torch.convolution = convolution
"""


@pytest.fixture
def jobs(tmp_path):
    def of(conv, environments="cpu: {}", gpus="{}"):
        path = tmp_path / "gpubench.yaml"
        host = f"{{gpus: {gpus}, environments: {{{environments}}}}}"
        path.write_text(f"hosts: {{box: {host}}}\nsuites: {{conv: {conv}}}")
        return [
            one.job
            for one in Catalogue(load_config(path), "box", made.night(0), Purpose.NIGHTLY).candidates()
        ]

    return of


def write_list(path, *batches):
    path.write_text("".join(f"conv -n {batch} -H 6 -W 6 -k 4\n" for batch in batches))


def test_each_fault_stays_with_its_pass(jobs, tmp_path):
    pytest.importorskip("torch")
    write_list(tmp_path / "list", 1, 2, 3, 4, 5, 6)
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    environment = f"cpu: {{python: {sys.executable}, variables: {{PYTHONPATH: {tmp_path}}}}}"
    (job,) = jobs("{repeats: 2, timeout_s: 8, replay: {from_log: list}}", environment)
    result = measure(job, tmp_path / "results")
    failed = {one.test.split(" c")[0]: one.status for one in result.measurements if one.is_failure}
    assert failed == {
        "fwd fp32 n2": Status.WRONG_OUTPUT,
        "fwd fp32 n3": Status.CRASHED,
        "fwd fp32 n4": Status.OUT_OF_MEMORY,
        "fwd fp32 n5": Status.UNSUPPORTED,
        "fwd fp32 n6": Status.TIMEOUT,
    }
    timed = [one for one in result.measurements if one.metric == CONV_US.name and one.value]
    assert [len(one.samples) for one in timed] == [2] * 13
    said = report([StoredResult(result, {})], None, tmp_path)
    assert "13 of 18 passes agree" in said and "    MIOpenDriver conv -n 2 -c 3 -H 6 -W 6 -k 4 " in said
    assert (tmp_path / "home/datasets/replayed.txt").read_text().count("\n") == 6


def test_replay_follows_the_published_dataset_on_every_gpu_and_variant(jobs, tmp_path):
    environments = "cpu: {}, cuda: {backend: cuda, variants: {off-by: {variables: {GPUBENCH_CUDNN: '0'}}}}"

    def planned():
        found = jobs("{out: data, replay: {shapes: 2}}", environments, "{gpu0: {}}")
        return {(job.model.name, job.environment.label, job.gpu.name): job for job in found}

    first = planned()
    assert set(first) == {
        ("full", "cpu", "cpu"),
        ("full", "cuda", "cpu"),
        ("replay", "cpu", "cpu"),
        ("replay", "cuda", "gpu0"),
        ("replay", "cuda+off-by", "gpu0"),
    }
    waiting = measure(first["replay", "cpu", "cpu"], tmp_path / "results")
    assert "no dataset has been published yet" in report([StoredResult(waiting, {})], None, tmp_path)
    write_list(tmp_path / "list", 1, 2, 3)
    assert main(["conv", "--from-log", str(tmp_path / "list"), "--out", str(tmp_path / "data")]) == 0
    (points,) = {job.points for job in planned().values() if job.model.name == "replay"}
    assert len(points) == 1 + 2 * 3


def test_a_list_that_is_gone_fails_the_job(jobs, tmp_path):
    (job,) = jobs("{replay: {from_log: gone.log}}")
    result = measure(job, tmp_path / "results")
    assert (job.points, result.status) == ((OFFERED,), Status.ENVIRONMENT_ERROR)
    assert "gone.log" in report([StoredResult(result, {})], None, tmp_path)


POINTS = [CONV_US.at(f"fwd fp32 n{batch} c3 i6x6 k4 f3x3") for batch in range(1, 5)]
SLOWED, WRONG = POINTS[:2]


def night(number, upgraded):
    noise = random.Random(number)
    values = {point: 100 * noise.gauss(1, 0.005) for point in POINTS}
    kernels = {point.test: ["winograd"] for point in POINTS}
    if upgraded:
        values |= {SLOWED: 1.3 * values[SLOWED], WRONG: Status.WRONG_OUTPUT}
        kernels[SLOWED.test] = ["naive", "transpose"]
    facts = KernelFacts(
        kernel_names=kernels, commands={p.test: f"MIOpenDriver {p.test[9:11]}" for p in POINTS}
    )
    job = made.job(number, suite="conv", model="replay", points=POINTS)
    driver = {"driver": "2.0" if upgraded else "1.0"}
    return made.result(job, list(values.values()), fingerprint=driver, facts=facts.model_dump())


def test_an_alert_names_the_shapes_their_kernels_and_their_commands(warehouse):
    made.store(warehouse, [night(number, upgraded=number >= 15) for number in range(20)])
    alerts = {alert.kind: alert for alert in checked(warehouse).alerts}
    assert {kind: (alert.cause, [one.test for one in alert.series]) for kind, alert in alerts.items()} == {
        "regression": ("driver", [SLOWED.test]),
        "failure": ("driver", [WRONG.test]),
    }
    said = "\n  kernels before: winograd\n  kernels now: naive + transpose\n  MIOpenDriver n1\n"
    assert said in body(alerts["regression"], None)
    assert "\n  kernels, as before: winograd\n  MIOpenDriver n2\n" in body(alerts["failure"], None)


def test_a_comparison_names_the_kernels_that_were_replaced():
    assert kernels_that_moved([(night(0, False), night(1, False))]) == []
    assert kernels_that_moved([(night(0, False), night(1, True))]) == [
        f"{WRONG.test}: kernels, as before: winograd; MIOpenDriver n2",
        f"{SLOWED.test}: kernels before: winograd; kernels now: naive + transpose; MIOpenDriver n1",
    ]


def test_a_comparison_says_whether_the_results_were_right():
    names = {"suite": "conv", "model": "replay", "test": WRONG.test, "metric": CONV_US.name, "unit": "us"}
    row = SeriesChange(outcome="undecided", **names)
    assert _checks([row]) == ["**Operations:** their results agree with the reference."]
    wrong = row.replace(outcome="newly failing", new_basis=row.new_basis.replace(failure=Status.WRONG_OUTPUT))
    assert _checks([row, wrong]) == ["**Operations: wrong** on the new side."]
