import json
from datetime import date
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpubench_ops.errors import InputError
from gpubench_ops.importers import ImportOptions, UnrecognisedError, find_files, read_file
from gpubench_ops.importers.file_names import moment_in_path
from gpubench_ops.records import Purpose, Status

BANNER = "ggml_vulkan: 0 = Some GPU (radv) | uma: 1 | fp16: 1 | matrix cores: none\n"
HEADER = "| model | size | params | backend | ngl | fa | test | t/s |\n|---|---|---|---|---|---|---|---|\n"
PP = "| llama 7B Q4_0 | 3.56 GiB | 6.74 B | Vulkan | 99 | 1 | pp512 | 1200.50 ± 3.10 |\n"
TG = "| llama 7B Q4_0 | 3.56 GiB | 6.74 B | Vulkan | 99 | 1 | tg128 | 50.25 ± 0.00 |\n"
FOOTER = "\nbuild: abc1234 (7000)\n"
MARKDOWN = BANNER + HEADER + PP + TG + FOOTER
HANG = "HW Exception by GPU node-1 (Agent handle: 0x1) reason :GPU Hang\n"
LOAD = "main: llama backend init\nllama_perf_context_print:        load time =    {} ms\n"


def json_row(**fields):
    row = {"build_commit": "abc1234", "backends": "ROCm", "model_filename": "/m/big-00001-of-00002.gguf"}
    row |= {"n_ubatch": 512, "n_threads": 8, "type_k": "f16", "flash_attn": True, "n_prompt": 512, "n_gen": 0}
    row |= {"test_time": "2026-03-01T02:00:00Z", "avg_ts": 12.0, "samples_ts": [10, 11, 15]}
    return json.dumps(row | fields) + "\n"


def values(run):
    return {(m.test, m.metric): m.value for m in run.result.measurements}


def test_markdown_takes_names_and_date_from_its_path(read):
    (run,), _ = read("2026-02-03/big-00001-of-00002__radv__hblt0__fa1__longctx8192.log", MARKDOWN)
    job = run.result.job
    assert (job.model.name, job.environment.label, job.night) == ("big", "radv+hblt0", date(2026, 2, 3))
    assert (job.suite, job.purpose, run.date_from) == ("gdn", Purpose.IMPORTED, "path")
    assert values(run) == {("pp512", "tokens_per_s"): 1200.5, ("tg128", "tokens_per_s"): 50.25}
    assert run.result.measurements[0].params == {"n_ubatch": 512, "flash_attn": 1}
    assert run.result.fingerprint.build == "abc1234"


def test_dates_are_never_invented(read):
    day = date(2026, 1, 1)
    assert read("m-20250101__env.log", "cc (GCC) 15.1.1 20250719\n" + MARKDOWN)[0][0].date_from is None
    assert read("m__env.log", MARKDOWN, date=day)[0][0].date_from == "option"
    (run,), _ = read("2020-01-01/a.jsonl", json_row(), date=day)
    assert (run.date_from, run.result.job.night) == ("contents", date(2026, 3, 1))


@pytest.mark.parametrize(
    "path",
    [
        "/2026/03/04/a.log",
        "/20260304T181438Z-x/a.log",
        "/2025-01-01/bench_2026-03-04.md",
        "/m__e__20260304.log",
    ],
)
def test_dates_in_paths(path):
    assert moment_in_path(Path(path)).date() == date(2026, 3, 4)


def test_a_file_name_that_is_not_utf8_can_be_stored(read):
    (run,), _ = read("caf\udce9__env.log", MARKDOWN)
    assert json.loads(run.result.model_dump_json())["job"]["model"]["name"] == "caf\ufffd"


def test_ids_follow_the_contents(read):
    def id_of(name, text):
        return read(name, text)[0][0].result.id

    first = id_of("a/2026-02-03/m__env.log", MARKDOWN)
    assert first == id_of("b/2026-02-03/m__env (1).log", MARKDOWN.replace("\n", "\r\n").encode("utf-16"))
    assert first != id_of("a/2026-02-04/m__env.log", MARKDOWN)
    assert first != id_of("a/2026-02-03/m__other.log", MARKDOWN)
    grown = json_row() + json_row(test_time="2026-03-02T02:00:00Z")
    assert id_of("a.jsonl", json_row()) == id_of("renamed.txt", grown)


def test_settings_that_change_the_test_become_parameters(read):
    rows = json_row() + json_row(n_threads=16) + json_row(type_k="q8_0") + json_row(samples_ts=[21])
    (run,), _ = read("a.jsonl", rows)
    found = [(m.params["n_threads"], m.params.get("type_k"), m.value) for m in run.result.measurements]
    assert found == [(8, None, 16), (16, None, 11), (8, "q8_0", 11)]
    assert run.result.job.model.name == "big"


@pytest.mark.parametrize(
    ("text", "status", "kept"),
    [
        (BANNER + HEADER + PP + HANG + "m failed (exit 0)\n", Status.DEVICE_LOST, 1),
        (BANNER + HEADER, Status.NO_RESULT, 0),
        ("", Status.NO_RESULT, 0),
        (BANNER + HEADER + PP + TG[:-12], Status.CRASHED, 1),
        ("[\n" + json_row(), Status.CRASHED, 1),
        ("Error: failed to start container x\n", Status.ENVIRONMENT_ERROR, 0),
        ("ggml_vulkan: No devices found.\n" + HEADER + PP + FOOTER, Status.CPU_FALLBACK, 0),
        (HEADER + PP.replace("Vulkan", "CPU") + FOOTER, Status.CPU_FALLBACK, 0),
        ("hipBLASLt error: Heuristic Fetch Failed!\n" + MARKDOWN, Status.OK, 2),
    ],
)
def test_failures_are_failures_and_keep_finished_rows(read, text, status, kept):
    (run,), _ = read("m__vulkan_radv.log", text)
    assert run.result.status is status
    assert sum(value is not None for value in values(run).values()) == kept


def test_a_cpu_run_that_nothing_contradicts_is_a_result(read):
    (run,), _ = read("logs/a.md", HEADER + PP.replace("Vulkan", "CPU") + FOOTER)
    assert (run.result.status, run.result.job.environment.name) == (Status.OK, "cpu")


def test_an_appended_log_keeps_its_processes_apart(read):
    runs, _ = read("m__env.log", BANNER + HEADER + HANG + "m failed (exit 134)\n" + MARKDOWN)
    assert [(run.result.status, len(values(run))) for run in runs] == [
        (Status.DEVICE_LOST, 0),
        (Status.OK, 2),
    ]


def test_an_unreadable_row_is_reported(read):
    _, warnings = read("m__env.log", HEADER + PP.replace("1200.50", "nan") + TG + FOOTER)
    assert "line 3" in warnings[0]


def test_stderr_is_read_with_its_results(read, tmp_path):
    (tmp_path / "a.stderr.log").write_text(BANNER + HANG)
    (run,), _ = read("a.jsonl", json_row())
    assert run.result.status is Status.DEVICE_LOST
    assert not read_file(tmp_path / "a.stderr.log", ImportOptions()).runs


def test_a_profiled_run_stays_out_of_the_series(read):
    (run,), _ = read("m__env.log", "Vulkan Timings:\n" + MARKDOWN)
    assert run.result.job.environment.label == "env+profiled"


def test_a_failed_load_is_no_load_time(read):
    text = LOAD.format(500) + "Hi    Elapsed #1: .9s\nRun #1 status: 0\n"
    text += "main: error: unable to load model\nElapsed #2: .3s\nRun #2 status: 1\nAvg over 1 runs: .900s\n"
    (run,), _ = read("m__env.log", text)
    assert values(run) == {("load", "load_s"): 0.5, ("load", "wall_s"): 0.9, ("load_mean", "wall_s"): 0.9}
    assert (run.result.status, run.result.job.suite) == (Status.CRASHED, "imported_load_time")


def test_a_result_file_keeps_its_id_and_brings_only_its_own_logs(read, tmp_path):
    (run,), _ = read("a.jsonl", json_row())
    document = run.result.model_dump(mode="json")
    document["job"]["purpose"] = "manual"
    document["runs"].append(document["runs"][0] | {"log": "../a.jsonl"})
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "imported.log").write_text(MARKDOWN)
    (again,), warnings = read("out/result.json", json.dumps(document), environment="other")
    assert (again.result.id, again.result.job.purpose) == (run.result.id, Purpose.MANUAL)
    assert again.logs == {"imported.log": MARKDOWN} and "outside" in warnings[0]
    assert list(find_files([tmp_path / "out", tmp_path / "out"])) == [tmp_path / "out" / "result.json"]
    with pytest.raises(InputError, match="not a whole result file: status"):
        read("out/result.json", json.dumps(document | {"status": "fine"}))


@pytest.mark.parametrize("text", ["Notes on the runs\n", b"\x89PNG\0\0\0\r", "file,label\na,ok\n", "{}"])
def test_other_files_are_unrecognised(read, text):
    with pytest.raises(UnrecognisedError):
        read("other.txt", text)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(MARKDOWN)), st.text(max_size=20))
def test_a_log_cut_anywhere_never_gives_a_wrong_number(read, length, noise):
    try:
        runs, _ = read("m__env.log", f"log: {noise}\n{MARKDOWN[:length]}".encode(errors="replace"))
    except UnrecognisedError:
        runs = []
    assert {value for run in runs for value in values(run).values()} <= {1200.5, 50.25}


CSV_HEADER = "build_commit;n_batch;n_ubatch;tensor_split;n_prompt;n_gen;test_time;avg_ts\n"


@pytest.mark.parametrize("count", ["2048", "2,048", "2.048", "2 048", "2,048E+03", "2048.0"])
def test_a_spreadsheets_number_formats_change_no_series(read, count):
    (run,), warnings = read(
        "a.csv", f"{CSV_HEADER}abc1234;{count};{count};0,0E+00;{count};0;2026-03-01T02:00:00Z;9,5"
    )
    (measured,) = run.result.measurements
    assert (measured.test, measured.value, warnings) == ("pp2048", 9.5, ())
    assert measured.params == {"n_ubatch": 2048, "flash_attn": "default"}


def test_rows_that_do_not_fit_their_header_are_no_failed_run(read):
    with pytest.raises(InputError, match=r"a\.csv:2: no row can be read"):
        read("a.csv", CSV_HEADER + "512;0;2026-03-01T02:00:00Z;9,5\n" * 2)
