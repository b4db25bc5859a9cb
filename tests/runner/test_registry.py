"""What the suites state about themselves agrees with what they plan and store."""

import json

import pytest

from gpubench_ops.llama.memory.sweep import SweepFacts as LlamaSweepFacts
from gpubench_ops.night.cases import Catalogue
from gpubench_ops.records import Environment, Model, Purpose, Result
from gpubench_ops.records.earlier_releases import from_file
from gpubench_ops.records.metric import GPU_VRAM_MIB, SHARED_METRICS
from gpubench_ops.runner.registry import all_metrics, all_suites
from gpubench_ops.runner.suite import NIGHTLY_POINT, Case
from gpubench_ops.suites.command.known_tests import remember
from gpubench_ops.suites.conv.suite import PUBLISHED
from gpubench_ops.suites.gdn.suite import GdnFacts
from gpubench_ops.suites.ops.known import KnownOperations, Operation
from gpubench_ops.suites.ops.settings import OpsSettings
from gpubench_ops.suites.vram_sweep.assessment import BatchSweepFacts
from tests import made
from tests.conftest import REPOSITORY
from tests.fake_machine import HOST, machine  # noqa: F401

EVERY_KIND_OF_POINT = {
    "conv": {"mode": "small", "replay": {"from_log": ["train.log"]}},
    "command": {"benchmarks": {"shell": {"command": "a", "format": "google-benchmark"}}},
    "vram_sweep": {
        "budgets_mib": [1000],
        "workloads": {"torch": {"declared_mib": {32: 900}}, "shell": {"command": "run {batch_size}"}},
    },
    "quantization": {"workloads": {"torch": {}, "shell": {"f32_command": "a", "int8_command": "b"}}},
}


@pytest.mark.parametrize("name", all_suites())
def test_a_suite_lists_exactly_the_metrics_that_it_plans(name, gdn_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.log").write_text("MIOpenDriver conv -n 1")
    suite = all_suites()[name]
    settings = suite.settings_type(**EVERY_KIND_OF_POINT.get(name, {}))
    points = [PUBLISHED] if name == "conv" else []
    for backend in ("cpu", "vulkan", "cuda", "hip"):
        environment = Environment(name="e", backend=backend, python="python3")
        remember(environment, "shell", "iteration_us", ["BM_copy"])
        model = Model(name="m", path=gdn_model)
        KnownOperations(operations={"ADD()": Operation()}).write(environment, model, OpsSettings())
        cases = suite.plan(settings, environment, [model])
        cases += [suite.under(case, {"spec_type": "ngram-mod"}) for case in cases if name == "server"]
        points += [point for case in cases for point in case.points]
    assert {point.metric for point in points} == {metric.name for metric in suite.metrics}
    for point in points:
        metric = all_metrics()[point.metric]
        assert (point.unit, point.better) == (metric.unit, metric.better)
        assert metric.watched or not point.watched


def test_no_name_is_defined_in_two_ways():
    defined = {
        *SHARED_METRICS,
        GPU_VRAM_MIB,
        *(metric for suite in all_suites().values() for metric in suite.metrics),
    }
    assert sorted(metric.name for metric in defined) == sorted(all_metrics())


def test_vram_and_weights_repeat_exactly_and_host_memory_does_not():
    sizes = [metric for metric in all_metrics().values() if metric.unit.startswith("MiB")]
    assert {metric.quantity for metric in sizes} == {"memory"}
    assert {metric.name for metric in sizes if not metric.repeats_exactly} == {
        *("peak_ram_mib", "net_ram_mib", "ram_growth_mib", "host_growth_mib"),
        *("base_ram_mib", "ram_mib_per_sample", "predicted_ram_mib"),
    }


@pytest.mark.parametrize(
    ("name", "every_days", "expected"),
    [
        ("llama_memory", None, [(NIGHTLY_POINT, 1), ("", 7)]),
        ("llama_memory", 3, [(NIGHTLY_POINT, 1), ("", 3)]),
        ("llama_memory", 1, [("", 1)]),
        ("gdn", None, [("", 1)]),
        ("gdn", 3, [("", 3)]),
    ],
)
def test_cadence_is_the_suites_own_unless_the_settings_say(name, every_days, expected):
    suite, case = all_suites()[name], Case(Model(name="m"), [PUBLISHED])
    scheduled = suite.scheduled(suite.settings_type(every_days=every_days), [case])
    assert [(case.part, case.every_days) for case in scheduled] == expected


def test_a_job_holds_every_setting_so_that_no_default_can_change_it(machine):  # noqa: F811
    config = machine.write_config(suites={"gdn": {}, "load_time": {}, "conv": {}, **EVERY_KIND_OF_POINT})
    jobs = [
        candidate.job for candidate in Catalogue(config, HOST, made.night(0), Purpose.NIGHTLY).candidates()
    ]
    assert {job.suite for job in jobs} == config.suites.keys()
    for job in jobs:
        settings = config.suites[job.suite]
        assert job.settings.keys() == type(settings).model_fields.keys()
        stored = json.loads(job.model_dump_json())["settings"]
        assert type(settings).model_validate(stored).model_dump() == settings.model_dump()


def test_the_facts_of_release_0_1_0_read_whole():
    types = {"gdn": GdnFacts, "vram_sweep": BatchSweepFacts, "llama_memory": LlamaSweepFacts}
    files = (REPOSITORY / "tests/fixtures/0.1.0/results").glob("*/result.json")
    results = [from_file(Result, file.read_bytes()) for file in files]
    typed = [result for result in results if result.facts and result.job.suite in types]
    assert {"gdn", "vram_sweep"} <= {result.job.suite for result in typed}
    for result in typed:
        facts = types[result.job.suite].of(result)
        assert facts.model_dump(mode="json", include=facts.model_fields_set) == result.facts
