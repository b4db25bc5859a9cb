"""The files of llama-bench's relatives, and tables that only look alike."""

import json
import sqlite3
from contextlib import closing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpubench_ops.errors import InputError
from gpubench_ops.importers import ImportOptions, read_file
from gpubench_ops.records import Status

HEAD = "| model | size | backend | test | t/s |\n| --- | --- | --- | --- | --- |\n"
SWEEP = """main: n_kv_max = 16384, n_batch = 2048, n_ubatch = 1024, flash_attn = 1, n_gpu_layers = 999, n_threads = 8
|    PP |     TG |   N_KV |   T_PP s | S_PP t/s |   T_TG s | S_TG t/s |
|-------|--------|--------|----------|----------|----------|----------|
|  1024 |    256 |      0 |    8.000 |   128.00 |   12.800 |    20.00 |
|  1024 |    256 |   1024 |   10.240 |   100.00 |   16.000 |    16.00 |
"""


def table(speed, command=""):
    return f"{command}\n{HEAD}| llama 7B | 3.56 GiB | CUDA | pp512 | {speed:.2f} ± 1.00 |\n"


def values(runs, metric="tokens_per_s"):
    return [(m.test, m.value) for run in runs for m in run.result.measurements if m.metric == metric]


def series(runs):
    return {(run.result.job.model.name, m.point) for run in runs for m in run.result.measurements}


@pytest.fixture
def field(shared_data):
    return lambda name: list(read_file(shared_data / "field" / name, ImportOptions()).runs)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("two-models.log", [("pp512", 404.67), ("tg128", 33.5), ("pp512", 853.47), ("tg128", 27.95)]),
        ("ik-gp.log", [("pp512", 122.55), ("pp8192", 74.34), ("tg64 @ d512", 8.2), ("tg64 @ d8192", 6.7)]),
        (
            "benchy.md",
            [("pp2048", 8521.08), ("tg32", 73.18), ("pp2048 @ d4096", 9450.36), ("tg32 @ d4096", 72.22)],
        ),
        ("batched.log", [("pp65536", 553.58), ("tg128 @ d65536", 6.36)]),
        ("bench.sql", [("pp512", 7324.546977), ("tg128", 120.346696)]),
    ],
)
def test_published_files(field, name, expected):
    runs = field(name)
    assert values(runs) == expected and {run.result.status for run in runs} == {Status.OK}
    assert len(series(runs)) == sum(len(run.result.measurements) for run in runs)


def test_settings_name_a_series_and_results_do_not(field):
    assert not series(field("fit1024.log")) & series(field("fit8192.log"))
    assert field("ik-gp.log")[0].result.measurements[0].params["mla"] == 3
    (benchy,) = field("benchy.md")
    assert values([benchy], "ttfr_ms")[0] == ("pp2048", 297.14) and benchy.result.job.suite == "imported"
    assert not any(m.params for m in benchy.result.measurements)
    assert [value for _, value in values(field("backend-ops.log"), "time_us")] == [296.84, 11222.01]


def test_a_database_gives_the_same_results_as_its_sql(field, shared_data, tmp_path):
    with closing(sqlite3.connect(tmp_path / "llama-bench.sqlite")) as database:
        database.executescript((shared_data / "field/bench.sql").read_text())
    (run,), (same,) = read_file(tmp_path / "llama-bench.sqlite", ImportOptions()).runs, field("bench.sql")
    assert (run.result.id, run.result.measurements) == (same.result.id, same.result.measurements)


def test_iks_json_and_sweep(read):
    row = {"build_commit": "abc1234", "model_type": "m", "n_prompt": 512, "n_gen": 64, "avg_ts": 8.2}
    rows = "\n".join(json.dumps(row | {"test": test}) for test in ("tg64@pp512", "pp512+tg64"))
    assert values(read("ik.json", rows)[0]) == [("tg64 @ d512", 8.2), ("pp512+tg64", 8.2)]
    runs, _ = read("sweep.log", "./llama-sweep-bench -m /models/big.gguf -c 16384\n" + SWEEP)
    assert values(runs) == [("pp1024", 128), ("tg256", 20), ("pp1024 @ d1024", 100), ("tg256 @ d1024", 16)]
    assert (
        runs[0].result.job.model.name == "big" and runs[0].result.measurements[0].params["n_ubatch"] == 1024
    )
    assert read("cut.log", SWEEP[:-20])[0][0].result.status is Status.CRASHED


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ("", "", 1),
        ("## Before", "## After", 2),
        ("llama-bench -m a.gguf -r 3", "llama-bench -m a.gguf -r 5 | tee log", 1),
        ("$ ./llama-bench -m a.gguf", "$ ./llama-bench -m b.gguf", 2),
        ("llama-bench -m a.gguf", "GGML_VK_DISABLE_COOPMAT=1 llama-bench -m a.gguf", 2),
        ("old/bin/llama-bench -m a.gguf", "new/bin/llama-bench \\\n  -m a.gguf", 2),
    ],
)
def test_command_lines_tell_tables_apart(read, first, second, count):
    runs, warnings = read("two.log", table(1000, first) + table(1010, second))
    assert (len(series(runs)), warnings) == (count, ())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(st.sampled_from([100, 200, 900]), st.floats(0.97, 1.03)), min_size=1, max_size=6))
def test_values_that_are_far_apart_are_never_pooled(read, speeds):
    runs, warnings = read("many.log", "".join(table(level * noise) for level, noise in speeds))
    levels = sorted({level for level, _ in speeds})
    assert (
        sorted(round(value, -2) for _, value in values(runs)) == levels and len(warnings) == len(levels) - 1
    )


def history(*cells):
    rows = (f"{day},radv,m,pp512,{metric},{value},{status}\n" for day, metric, value, status in cells)
    return "date,environment,model,test,metric,value,status\n" + "".join(rows)


@pytest.mark.parametrize(
    ("word", "status"),
    [
        ("timed out", Status.TIMEOUT),
        ("Killed", Status.OUT_OF_MEMORY),
        ("FAILED (exit 134)", Status.CRASHED),
        ("not ok", Status.NO_RESULT),
        ("✗", Status.NO_RESULT),
        ("Passed", Status.OK),
    ],
)
def test_an_unknown_status_is_never_good(read, word, status):
    (run,), warnings = read("t.csv", history(("2026-01-10", "tps", 5, word)))
    assert run.result.status is status and bool(warnings) == (status is Status.NO_RESULT)
    assert run.result.measurements[0].value == (5 if status is Status.OK else None)


def test_only_an_unknown_status_can_be_ignored(read):
    (run,), _ = read("t.csv", history(("2026-01-10", "tps", 5, "green")), ignore=("status",))
    assert run.result.status is Status.OK


def test_numbers_with_a_unit_or_a_spread(read):
    cells = [("peak_vram_mib", "1991 MiB"), ("tps", "1126.4 ± 3.2"), ("load_s", "1500ms")]
    runs, _ = read("t.csv", history(*(("2026-01-10", metric, value, "ok") for metric, value in cells)))
    assert {(m.value, m.unit) for m in runs[0].result.measurements} == {
        (1991, "MiB"),
        (1126.4, "tokens/s"),
        (1500, "ms"),
    }
    with pytest.raises(InputError, match=r"t\.csv:2: .*'GB'"):
        read("t.csv", history(("2026-01-10", "peak_vram_mib", "2 GB", "ok")))


@pytest.mark.parametrize(
    ("day", "message"), [("2062-01-10", "in the future"), ("26-01-10", "could be 2010-01-26 or 2026-01-10")]
)
def test_doubtful_dates_are_refused(read, day, message):
    with pytest.raises(InputError, match=rf"t\.csv:2: .*{message}"):
        read("t.csv", history((day, "tps", 5, "ok")))
    with pytest.raises(InputError, match="in the future"):
        read("2062-01-10/run.log", table(1000))


def test_a_column_that_hides_every_cause_is_named(read):
    rows = "".join(f"2026-01-1{day},radv,m,pp512,5,b{day},run{day},lab\n" for day in range(5))
    (warning,) = read("t.csv", "date,environment,model,test,value,build,run_id,room\n" + rows)[1]
    assert "--ignore run_id" in warning


def test_an_endless_line_and_nested_json_are_refused(read):
    with pytest.raises(InputError, match=r"t\.csv:2: the line is over the limit"):
        read("t.csv", history() + "x" * 2**21)
    with pytest.raises(InputError, match="not a benchmark"):
        read("n.json", '{"a":' * 200_000)
