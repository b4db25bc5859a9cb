import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.suites.command.frameworks import timings
from gpubench_ops.suites.command.output import NoNumber, cases_of, samples_of
from gpubench_ops.suites.command.settings import OwnMetric
from gpubench_ops.suites.command.wrong import find_wrong

RATE = OwnMetric(better="higher", pattern=r"rate: (\S+)")
FIELD = OwnMetric(better="higher")


def test_every_match_is_a_sample():
    assert samples_of("r", RATE, "\x1b[1mrate: 10\x1b[0m\r\nrate: 1.5e1\r\n") == [10, 15]


def test_json_is_found_among_other_output():
    text = 'warming {up}\n{"r": 1}\nlog {"step": 2} {\n "r": [2, "3"],\n "a": {"b.c": [7, 8]}\n}'
    assert samples_of("r", FIELD, text) == [1, 2, 3]
    assert samples_of("x", OwnMetric(better="lower", key="a.b.c"), text) == [7, 8]


def test_a_known_metric_is_converted_to_its_unit():
    assert samples_of("load_s", OwnMetric(better="lower", unit="ms"), '{"load_s": 1500}') == [1.5]


@pytest.mark.parametrize(
    ("metric", "text", "words"),
    [
        (RATE, "epoch 1\nloss exploded", "nothing matches .* ends with 'epoch 1 loss exploded'"),
        (RATE, "", "ends with nothing"),
        (RATE, "rate: 5\nrate: NaN", "not a number: 'NaN'"),
        (RATE, "rate: 1,234", "not a number: '1,234'"),
        (FIELD, '{"r": null}', "not a number: 'null'"),
        (FIELD, '{"r": true}', "not a number: 'true'"),
        (FIELD, '{"r": Infinity}', "not a number"),
        (FIELD, '{"old": {"r": 5}, "r": ', "no JSON object has 'r'"),
        (FIELD, '{"a":' * 100_000, "no JSON object has 'r'"),
    ],
    ids=range(9),
)
def test_no_number_is_a_failure_that_quotes_the_output(metric, text, words):
    with pytest.raises(NoNumber, match=words):
        samples_of("r", metric, text)


@given(st.floats(allow_nan=False, allow_infinity=False), st.text("ab {}:\n", max_size=20))
def test_any_number_is_read_back(value, noise):
    assert samples_of("r", FIELD, f"{noise}\n{json.dumps({'r': value})}\n{noise}") == [value]
    assert samples_of("r", RATE, f"{noise}rate: {value}\n{noise}") == [value]


def test_google_benchmarks_repetitions_are_samples_and_its_errors_failures():
    def row(name, time, unit="ns", **more):
        return {"name": name, "run_name": name, "real_time": time, "time_unit": unit, **more}

    rows = [
        row("copy/8", 1000),
        row("copy/8", 3000),
        row("copy/8", 99, aggregate_name="stddev"),
        row("only", 7, "ms", aggregate_name="mean"),
        row("only", 2, "ms", aggregate_name="median"),
        {"name": "copy_BigO", "run_name": "copy", "aggregate_name": "BigO"},
        row("skipped", 0, skipped=True),
        row("broken", 0, error_occurred=True, error_message="no file"),
    ]
    found = timings("google-benchmark", json.dumps({"context": {}, "benchmarks": rows}))
    assert "no file" in str(found.pop("broken"))
    assert found == {"copy/8": [1, 3], "only": [2000]}


def test_pytest_benchmarks_median_is_read():
    rows = [{"name": "test_a[1]", "fullname": "t.py::test_a[1]", "stats": {"median": 0.002, "mean": 9}}]
    assert timings("pytest-benchmark", json.dumps({"benchmarks": rows})) == {"t.py::test_a[1]": [2000]}
    with pytest.raises(NoNumber, match="no tests ran"):
        timings("pytest-benchmark", "no tests ran")


CRITERION = r"(?P<test>\S+)\s+time:\s+\[\S+ \S+ (?P<value>[0-9.]+) (?P<unit>\S+)"


def test_each_named_case_has_its_own_samples_in_one_unit():
    text = (
        "fft/64   time:   [970 µs 980 µs 990 µs]\nfft/a_long_name\n   time:   [1.3 ms 1.31 ms 1.4 ms]\n"
        "nop time: [1 ps 500 ps 900 ps]\nodd time: [1 cycles 2 cycles 3 cycles]\n"
    )
    found = cases_of("t", OwnMetric(better="lower", unit="us", pattern=CRITERION), text)
    assert "'cycles' does not convert to us" in str(found.pop("odd"))
    assert found == {"fft/64": [980], "fft/a_long_name": [pytest.approx(1310)], "nop": [0.0005]}


def test_a_unit_after_the_number_is_converted_without_a_group_for_it():
    metric = OwnMetric(better="lower", unit="us", pattern=r"time: ([0-9.]+)")
    assert samples_of("t", metric, "time: 980 µs\ntime: 1.5ms\ntime: 7 min 9 max\ntime: 2 s=4") == [
        980,
        1500,
        7,
        2,
    ]


@pytest.mark.parametrize(
    ("text", "cases", "is_everything"),
    [
        ("conv_1 ok\nconv_10: FAILED\n1 of 7 FAILED", {"conv_10"}, False),
        ("conv 3x3 grouped FAILED.", {"conv 3x3 grouped"}, False),
        ("\x1b[31mFAILED\x1b[0m conv_1.\r\n", {"conv_1"}, False),
        ("conv_1/8 FAILED", set(), True),
        ("conv_1 ok", set(), False),
    ],
)
def test_a_wrong_line_names_whole_cases(text, cases, is_everything):
    found = find_wrong("FAILED", text, ["conv_1", "conv_10", "conv 3x3", "conv 3x3 grouped"])
    assert (found.cases.keys(), bool(found.everything)) == (cases, is_everything)


def test_hyperfines_median_is_read_unless_its_runs_failed():
    rows = [
        {"command": "pack", "median": 0.25, "stddev": None, "exit_codes": [0]},
        {"command": "unpack", "median": 0.001, "exit_codes": [0, 1, None]},
    ]
    found = timings("hyperfine", "Benchmark 1: pack\n" + json.dumps({"results": rows}))
    assert "failed in 2" in str(found.pop("unpack"))
    assert found == {"pack": [250_000]}


def test_criterions_typical_time_is_read():
    lines = [
        {"reason": "benchmark-complete", "id": "fft/64", "typical": {"estimate": 980_000, "unit": "ns"}},
        {"reason": "group-complete", "group_name": "fft", "benchmarks": ["fft/64"]},
    ]
    assert timings("criterion", "\n".join(map(json.dumps, lines))) == {"fft/64": [980]}
