"""Calibration against a simulated backend whose compute buffer has a knee."""

from dataclasses import replace
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.errors import InputError
from gpubench_ops.llama.memory.calibration import Calibration, Peak
from gpubench_ops.llama.memory.graph import Graph
from gpubench_ops.llama.memory.layout import CacheShape, MemoryLayout
from gpubench_ops.llama.memory.prediction import predict
from gpubench_ops.llama.memory.sweep import Sweep
from gpubench_ops.llama.memory_fit import will_it_fit
from gpubench_ops.llama.memory_sizes import MIB, RunShape, exact_mib

LAYOUT = MemoryLayout(
    architecture="qwen35",
    trained_context=262144,
    weight_bytes=952 * MIB,
    gpu_weight_bytes=952 * MIB,
    caches=((CacheShape(heads=2, key_size=256, value_size=256), 6),),
    state_bytes=19 * MIB,
    graph=Graph(widest=23552, vocabulary=23552),
)
SWEEP = [
    *(RunShape(context) for context in (2048, 4096, 8192, 16384, 32768, 65536)),
    *(RunShape(4096, ubatch) for ubatch in (256, 1024, 2048)),
    RunShape(4096, kv_type="q8_0"),
    RunShape(65536, kv_type="q8_0"),
]


def simulated_mib(run, knee=10000):
    compute = run.n_ubatch * (94208 + 6 * max(run.cells - knee, 0)) / MIB
    conversion = run.cells * 2048 / MIB if run.kv_type != "f16" else 0
    return exact_mib(LAYOUT, run) + 80 + compute + conversion


def calibration(knee=10000, sweep=SWEEP):
    return Calibration(LAYOUT, [Peak(run, simulated_mib(run, knee)) for run in sweep])


def largest_context(layout, run, budget, known=None):
    sweeps = [Sweep("box", "gpu", "radv", "m", date(2026, 1, 1), known, ())] if known else []
    return will_it_fit(layout, run, sweeps, budget_mib=budget, build=10000).max_context


@given(knee=st.integers(1000, 70000), context=st.integers(2048, 65536))
def test_contexts_between_those_swept_are_within_2_percent(knee, context):
    predicted = predict(LAYOUT, RunShape(context), calibration(knee))
    assert predicted.total_mib == pytest.approx(simulated_mib(RunShape(context), knee), rel=0.02)
    assert predicted.notes == ()  # without a calibration, a note says so


@given(knee=st.integers(1000, 200000), context=st.integers(66000, 262144))
def test_extrapolation_is_flagged_and_allows_for_a_knee_not_yet_seen(knee, context):
    predicted = predict(LAYOUT, RunShape(context), calibration(knee))
    assert predicted.total_mib >= simulated_mib(RunShape(context), knee) - 0.01
    assert "extrapolated" in predicted.notes[0]


@given(st.integers(4096, 65536), st.integers(256, 2048), st.sampled_from(["f16", "q8_0"]))
def test_the_axes_combine(context, ubatch, kv_type):
    run = RunShape(context, ubatch, kv_type)
    assert predict(LAYOUT, run, calibration()).total_mib == pytest.approx(simulated_mib(run), rel=0.02)


def test_what_was_not_swept_is_said():
    predicted = predict(LAYOUT, RunShape(300000, 1024, "q4_0", 1), calibration(sweep=SWEEP[:1]))
    for words in ("extrapolated", "only ubatch 512", "no KV type q4_0", "trained for a context of 262,144"):
        assert words in " ".join(predicted.notes)
    assert "not calibrated" in predict(LAYOUT, RunShape(4096)).notes[0]


def test_one_wild_repeat_does_not_move_a_point():
    peaks = [Peak(RunShape(4096), mib) for mib in (1100, 1100, 9000)]
    assert predict(LAYOUT, RunShape(4096), Calibration(LAYOUT, peaks)).total_mib == pytest.approx(1100)


@given(st.floats(2000, 3500), st.booleans(), st.sampled_from([1, 4]))
def test_the_largest_context_fits_and_the_next_does_not(budget, calibrated, sequences):
    known, run = calibration() if calibrated else None, RunShape(4096, sequences=sequences)
    context = largest_context(LAYOUT, run, budget, known)
    fits, next_one = (
        predict(LAYOUT, replace(run, context=c), known) for c in (context, context + 256 * sequences)
    )
    assert fits.total_mib <= budget < next_one.total_mib


def test_the_largest_context_has_bounds():
    assert largest_context(LAYOUT, RunShape(4096), 900) is None
    assert largest_context(LAYOUT, RunShape(4096), 1e6) == 262144
    with pytest.raises(InputError, match="positive"):
        largest_context(LAYOUT, RunShape(4096), float("nan"))
    with pytest.raises(InputError, match="context must be from 1"):
        RunShape(0)
