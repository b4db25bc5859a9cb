import math
import multiprocessing
import threading

import pytest
import yaml
from tqdm.auto import tqdm

from gpubench_ops.errors import InputError
from gpubench_ops.quality import gate
from gpubench_ops.quality.expectations import suite_path
from gpubench_ops.records import LOAD_S, PEAK_VRAM_MIB, Result, Run, Status, Telemetry
from gpubench_ops.runner.registry import all_metrics
from gpubench_ops.warehouse.results import read_result
from tests import made

LOAD, PEAK = LOAD_S.at("cold"), PEAK_VRAM_MIB.at("cold")


def result(point=made.PP512, value=1000.0, *, marks=(), backend="vulkan", **telemetry):
    run = Run(
        label="run", status=Status.OK, backend=backend, telemetry=Telemetry(total_vram_mib=8000, **telemetry)
    )
    measurements = [point.measured([[value]], marks=marks, runs=[0])]
    return made.result(made.job(points=(point,)), [1], measurements=measurements, runs=[run])


def reasons(results):
    quarantined = gate.quarantine(results)
    return [quarantined.get((one.id, 0)) for one in results]


def edit(home, text):
    (home / "expectations").mkdir(parents=True)
    (home / "expectations/measurements.yaml").write_text(text)


def test_every_shipped_expectation_can_fail_and_takes_only_its_own_row():
    bad = {
        "not a number": result(value=math.nan),
        "not finite": result(LOAD, math.inf),
        "not a possible throughput": result(value=0),
        "a time or a peak of memory must be above zero": result(LOAD, -1),
        "more memory than the GPU has": result(PEAK, 9000),
        "ran on another backend than the environment's": result(backend="cpu"),
        "was not alone on the GPU": result(others_vram_mib=4000),
        "not a possible share": result(all_metrics()["same_top_pct"].at("batch"), 101),
        "a divergence cannot be negative": result(all_metrics()["kl_divergence"].at("batch"), -1),
        "not a possible perplexity": result(all_metrics()["perplexity"].at("batch"), 0.5),
        "not a possible energy use": result(all_metrics()["tokens_per_j"].at("pp8"), 0),
    }
    shipped = yaml.safe_load(suite_path("measurements").read_text())["expectations"]
    assert bad.keys() == {entry["description"] for entry in shipped}
    from_disk = [Result.model_validate_json(one.model_dump_json()) for one in (result(), *bad.values())]
    assert reasons(from_disk) == [None, *bad]


def test_a_suites_own_times_and_shares_are_bounded_and_its_differences_are_not():
    values = {"ttft_ms": 0, "cache_reuse_pct": 101, "host_growth_mib": 0, "vram_growth_mib": -1}
    assert reasons([result(all_metrics()[name].at("a"), value) for name, value in values.items()]) == [
        *("a time or a peak of memory must be above zero", "not a possible share"),
        *(None, None),
    ]


def test_nothing_that_could_be_a_regression_is_quarantined():
    results = [
        result(),
        result(value=1e-6),
        result(LOAD, 1e6),
        result(PEAK, 8000),
        result(value=10, marks=["unstable"]),
        result(value=10, marks=["throttled"], throttled=("thermal slowdown",)),
        result(others_vram_mib=300, other_processes=("Xorg (pid 9), 300 MiB",)),
        made.result(made.job(), [Status.CRASHED]),
    ]
    assert gate.quarantine(results) == {}


def test_a_quarantined_row_is_stored_with_its_reason_and_is_not_valid(warehouse):
    shared = result(others_vram_mib=4000, other_processes=("ollama (pid 7), 4000 MiB",))
    made.store(warehouse, [shared], gated=True)
    with warehouse.reading() as session:
        stored = read_result(session, shared.id)
    assert stored.quarantined == {0: "was not alone on the GPU (also on the GPU: ollama (pid 7), 4000 MiB)"}
    assert (stored.result.measurements[0].value, stored.valid) == (1000, [])


def test_a_job_is_missing_unless_each_point_has_a_value_or_a_reason():
    whole, failed, partial, silent = (made.job(points=(made.PP512, made.TG128)) for _ in range(4))
    results = [
        made.result(whole, [1, 2]),
        made.result(failed, [Status.TIMEOUT, Status.DEFERRED]),
        made.result(partial, [1, 2], measurements=[made.PP512.measured([[1]])]),
    ]
    assert gate.missing([whole, failed, partial, silent], results) == [partial, silent]


def test_an_edited_suite_replaces_the_shipped_one(home):
    edit(
        home,
        """expectations:
  - type: expect_column_values_to_be_between
    description: too fast for this card
    kwargs: {column: tokens_per_s, max_value: 5e4}
""",
    )
    results = [result(value=6e4), result(LOAD, 6e4), result(backend="cpu")]
    assert reasons(results) == ["too fast for this card", None, None]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("{type: expect_nothing, kwargs: {}}", ":2: .*expect_nothing"),
        (
            "{type: expect_column_values_to_not_be_null, kwargs: {column: speed}}",
            ":2: .*speed.*the columns are",
        ),
        ("{type: expect_column_values_to_be_between, kwargs: {column: value, maximum: 1}}", ":2: .*maximum"),
        (
            "{type: expect_column_values_to_be_between, kwargs: {column: model, max_value: 1}}",
            ":2: .*cannot be",
        ),
        ("just words", ":2: not an expectation"),
        ("{type: [", ":[23]: not YAML"),
    ],
)
def test_a_broken_suite_is_an_error_and_never_a_pass(home, entry, message):
    edit(home, f"expectations:\n  - {entry}\n")
    with pytest.raises(InputError, match=f"measurements.yaml{message}"):
        gate.quarantine([result()])


def test_an_empty_suite_file_is_an_error(home):
    edit(home, "")
    with pytest.raises(InputError, match="one list named `expectations`"):
        gate.try_suites()


def test_a_forked_process_that_dies_in_the_gate_does_not_block_it():
    gate.quarantine([result()])
    lock = tqdm.get_lock()
    child = multiprocessing.get_context("fork").Process(target=lock.acquire)
    child.start()
    child.join()
    after = threading.Thread(target=gate.quarantine, args=[[result()]], daemon=True)
    after.start()
    after.join(60)
    assert not after.is_alive()
