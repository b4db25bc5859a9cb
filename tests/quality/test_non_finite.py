"""A sample that is NaN or infinite keeps its value out of every history, wherever it stands."""

import math

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sqlalchemy import text

from gpubench_ops.cli.main import main
from gpubench_ops.home import write_atomically
from gpubench_ops.quality import gate
from gpubench_ops.records import TOKENS_PER_S, Measurement, Status
from gpubench_ops.runner.attempt import attempt
from gpubench_ops.runner.bench import Bench
from gpubench_ops.runner.registry import all_metrics
from gpubench_ops.warehouse.results import read_result
from tests import made

HIDDEN = [[math.nan], [7.0], [7.1]]


@st.composite
def spoilt_samples(draw):
    samples = draw(st.lists(st.lists(st.floats(1, 1000), min_size=1, max_size=5), min_size=1, max_size=5))
    process = samples[draw(st.integers(0, len(samples) - 1))]
    process.insert(draw(st.integers(0, len(process))), draw(st.sampled_from([math.nan, math.inf, -math.inf])))
    return samples


def stating_seven(samples, point=made.PP512):
    """A result as release 0.1.0 wrote it: the median hid the bad sample."""
    measurement = Measurement(**dict(point), value=7.0, samples=samples)
    return made.result(made.job(points=(point,)), [1], measurements=[measurement])


def history(warehouse):
    with warehouse.reading() as session:
        return session.scalars(text("SELECT value FROM nightly_history")).all()


@settings(max_examples=40)
@given(spoilt_samples())
@example(HIDDEN)
def test_a_bad_sample_in_any_position_is_quarantined(samples):
    live = made.result(made.job(), [1], measurements=[made.PP512.measured(samples)])
    assert not math.isfinite(live.measurements[0].value)
    from_file, good = stating_seven(samples), stating_seven([[7.0]])
    assert gate.quarantine([live, good, from_file]).keys() == {(live.id, 0), (from_file.id, 0)}


def test_an_edited_suite_cannot_let_it_in(home):
    entry = "{type: expect_column_values_to_not_be_null, kwargs: {column: host}}"
    write_atomically(home / "expectations/measurements.yaml", f"expectations: [{entry}]")
    assert list(gate.quarantine([stating_seven(HIDDEN)]).values()) == ["not finite"]


def test_an_imported_result_file_is_quarantined_and_keeps_its_samples(warehouse, tmp_path):
    result = stating_seven(HIDDEN)
    write_atomically(tmp_path / "old/result.json", result.model_dump_json())
    assert main(["import", str(tmp_path / "old")]) == 0
    with warehouse.reading() as session:
        stored = read_result(session, result.id)
    assert (stored.quarantined, stored.valid, history(warehouse)) == ({0: "not a number"}, [], [])
    assert stored.result.measurements[0].samples[1:] == ((7.0,), (7.1,))


@pytest.fixture
def strict_point(monkeypatch):
    metric = TOKENS_PER_S.replace(name="strict", non_finite_fails=True)
    monkeypatch.setitem(all_metrics(), metric.name, metric)
    return metric.at("pp512")


def test_it_fails_a_live_job_where_the_metric_says_so(strict_point, tmp_path):
    job = made.job(points=(strict_point,))
    with attempt(job, tmp_path) as this:
        this.bench = Bench(job, None, tmp_path, tmp_path)
        this.bench.record(strict_point.measured(HIDDEN))
    assert (this.result.status, this.result.detail) == (Status.NO_RESULT, "pp512: measured as nan")


def test_it_is_stored_as_a_failure_where_the_metric_says_so(strict_point, warehouse):
    (result,) = made.store(warehouse, [stating_seven(HIDDEN, strict_point)], gated=True)
    with warehouse.reading() as session:
        (measurement,) = read_result(session, result.id).result.measurements
    assert (measurement.is_failure, measurement.value, history(warehouse)) == (True, None, [])


def test_expectations_see_a_column_for_each_registered_metric(strict_point, home):
    entry = "{type: expect_column_values_to_be_between, description: high, kwargs: {column: strict, max_value: 5}}"
    write_atomically(home / "expectations/measurements.yaml", f"expectations: [{entry}]")
    own, other = stating_seven([[7.0]], strict_point), stating_seven([[7.0]])
    assert gate.quarantine([own, other]) == {(own.id, 0): "high"}
