"""A file is what its contents prove it to be, and a failure needs evidence."""

import json
from datetime import date

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpubench_ops.errors import InputError
from gpubench_ops.importers import ImportOptions, UnrecognisedError, read_file
from gpubench_ops.records import Status
from tests.importers.test_logs import BANNER, CSV_HEADER, FOOTER, HANG, HEADER, MARKDOWN, PP, json_row

SERVER = BANNER + "main: llama backend init\nsrv  update_slots: all slots are idle\n"
BATCHED = (
    "| PP | TG | B | N_KV | S_PP t/s | S_TG t/s |\n|-|-|-|-|-|-|\n| 512 | 32 | 1 | 544 | {} | 80.00 |\n\n"
)
BENCHY = """| model | test | t/s (total) | t/s (req) | ttfr (ms) |
|:--|--:|--:|--:|--:|
| m | ctx_pp @ d4096 (c2) | 900.00 ± 1.00 | 450.00 ± 1.00 | 70.00 ± 1.00 |
| m | tg32 @ d4096 (c2) | 60.00 ± 1.00 | 31.00 ± 1.00 | |

llama-benchy (0.4.0)
date: 2026-08-14 11:45:39 | latency mode: generation
"""
VLLM = {
    "date": "20260814-113013",
    "model_id": "org/m",
    "num_prompts": 10,
    "request_rate": "inf",
    "completed": 10,
}
VLLM |= {"total_input_tokens": 10_240, "output_throughput": 280.5, "median_ttft_ms": 750.25}


def found(runs):
    return {(m.point.label, m.metric): m.value for run in runs for m in run.result.measurements}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("run.log", BANNER),
        ("run.stderr", BANNER),
        ("m__vulkan.log", SERVER),
        ("server.log", SERVER + HANG),
        ("m__vulkan.log", BANNER + "Final estimate: PPL = 6.1\n"),
        ("chat.log", BANNER + "main: llama backend init\n> hello\n"),
        ("version.log", BANNER + "error: invalid parameter for argument: --version\nexit_code: 0\n"),
        ("troubleshooting.md", BANNER + HANG),
        ("plot.py", 'NAMES = [\n    "build_commit", "n_gen", "test_time", "avg_ts",\n]\nx = {"avg_ts": 1}\n'),
        ("calibration.json", '{"build_commit": "abc1234", "points": [{"depth": 0, "avg_ts": 118.0}]}'),
        ("README.md", "| model | test | t/s |\n|---|---|---|\n| big | prefill | about 900 |\n"),
        ("summary.csv", "model,toolbox,n_prompt,n_gen,avg_ts,build_commit\nbig,radv,0,128,16.2,abc1234\n"),
        ("summary.json", '[{"model": "big", "n_prompt": 0, "n_gen": 128, "avg_ts": 16.2}]'),
    ],
)
def test_what_shows_neither_a_result_nor_a_failed_run_is_left_out(read, name, text):
    with pytest.raises(UnrecognisedError):
        read(name, text)


@pytest.mark.parametrize(
    ("name", "text", "status"),
    [
        ("run.log", BANNER + HANG, Status.DEVICE_LOST),
        ("run.log", BANNER + "exit code: 137\n", Status.OUT_OF_MEMORY),
        ("run.csv", CSV_HEADER, Status.NO_RESULT),
        ("m__vulkan.log", BANNER, Status.NO_RESULT),
    ],
)
def test_a_failure_with_evidence_is_kept(read, name, text, status):
    assert [run.result.status for run in read(name, text)[0]] == [status]


@pytest.mark.parametrize(
    ("log", "status", "is_stderr"),
    [(BANNER, Status.OK, True), (BANNER + HANG, Status.DEVICE_LOST, True), (SERVER + HANG, Status.OK, False)],
)
def test_a_log_beside_results_is_their_stderr(read, tmp_path, log, status, is_stderr):
    (tmp_path / "run.log").write_text(log)
    (run,), _ = read("run.jsonl", json_row())
    assert (run.result.status, log in run.logs["imported.log"]) == (status, is_stderr)
    if is_stderr:
        assert not read_file(tmp_path / "run.log", ImportOptions()).runs


def test_a_banner_after_a_finished_run_is_no_second_run(read, tmp_path):
    (tmp_path / "run.log").write_text(BANNER)
    assert [run.result.status for run in read("run.md", MARKDOWN)[0]] == [Status.OK]


@pytest.mark.parametrize(
    ("column", "cell", "status"),
    [
        ("status", "FAILED", Status.CRASHED),
        ("Status", "wrong_output", Status.WRONG_OUTPUT),
        ("Result", "timed out", Status.TIMEOUT),
        ("exit_code", "134", Status.CRASHED),
        ("success", "False", Status.CRASHED),
        ("exit_code", "0", Status.OK),
        ("result", "unchanged", Status.OK),
    ],
)
def test_a_row_that_failed_has_no_value_whatever_stands_beside_it(read, column, cell, status):
    history = f"date,environment,model,test,value,{column}\n2026-01-10,e,m,pp512,9.5,{cell}\n"
    bench = f"{CSV_HEADER.strip()};{column}\nabc1234;1;1;0;512;0;2026-03-01T02:00:00Z;9.5;{cell}\n"
    for text in (history, bench):
        (run,), _ = read("t.csv", text)
        (row,) = run.result.measurements
        assert (run.result.status, row.status, row.value) == (status, status, 9.5 if status == "ok" else None)
    if status is not Status.OK:
        with pytest.raises(InputError, match=r"t\.csv:2: .* cannot be ignored"):
            read("t.csv", history, ignore=(column,))


def test_a_row_that_its_log_finished_before_failing_keeps_its_value(read):
    (run,), _ = read("t.csv", "date,env,model,test,value,log_status\n2026-01-10,e,m,pp512,9.5,gpu_hang\n")
    assert (run.result.status, run.result.measurements[0].value) == (Status.DEVICE_LOST, 9.5)


def test_a_batched_table_takes_its_sections_model_and_build(read):
    text = f"# Box\n## org/a-7B-GGUF\n### Batched\n{BATCHED.format(100)}### Single\n{HEADER}{PP}{FOOTER}"
    text += f"## Results\n```\n# big-70B\n```\n{BATCHED.format(200)}## [b.gguf](link)\n{BATCHED.format(300)}"
    batched = [run.result for run in read("all.md", text)[0] if run.result.job.suite == "imported"]
    assert [(r.job.model.name, r.fingerprint.build, r.job.environment.name) for r in batched] == [
        ("org/a-7B-GGUF", "abc1234", "vulkan"),
        ("unknown", None, "unknown"),
        ("b", None, "unknown"),
    ]


def test_benchy_at_several_requests_a_time(read):
    (run,), warnings = read("chat.md", BENCHY)
    assert (run.result.status, run.result.job.night, warnings) == (Status.OK, date(2026, 8, 14), ())
    assert found([run]) == {
        ("ctx_pp @ d4096 concurrency=2", "tokens_per_s"): 900,
        ("ctx_pp @ d4096 concurrency=2", "tokens_per_s_req"): 450,
        ("ctx_pp @ d4096 concurrency=2", "ttfr_ms"): 70,
        ("tg32 @ d4096 concurrency=2", "tokens_per_s"): 60,
        ("tg32 @ d4096 concurrency=2", "tokens_per_s_req"): 31,
    }
    assert read("cut.md", BENCHY[: BENCHY.index("31.00")])[0][0].result.status is Status.CRASHED


def test_vllm_results_with_another_load_or_failed_requests(read):
    others = [{}, {"total_input_tokens": 80_000}, {"completed": 9, "date": "20260815-113013"}]
    runs, _ = read("serve.json", "\n".join(json.dumps(VLLM | other) for other in others))
    assert found(runs[:2]) == {
        (f"serve num_prompts=10 prompt_tokens={length}", metric): value
        for length in (1000, 8000)
        for metric, value in (("tokens_per_s", 280.5), ("ttft_ms", 750.25))
    }
    assert runs[2].result.status is Status.CRASHED and set(found(runs[2:]).values()) == {None}
    assert found(read("pasted.md", f"```json\n{json.dumps(VLLM)}\n```\n")[0]) == found(runs[:1])
    with pytest.raises(InputError, match=r"serve\.json:1: output_throughput"):
        read("serve.json", json.dumps(VLLM | {"output_throughput": "fast"}))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(st.sampled_from([BENCHY, json.dumps(VLLM)]), st.integers(0, 300))
def test_a_clients_file_cut_anywhere_never_gives_a_wrong_number(read, text, length):
    try:
        runs, _ = read("cut.txt", text[:length])
    except InputError:
        runs = []
    assert set(found(runs).values()) <= {900, 450, 70, 60, 31, 280.5, 750.25}


def test_published_files(shared_data):
    def runs(name):
        return list(read_file(shared_data / "field" / name, ImportOptions()).runs)

    (run,) = runs("sidecar/2026-05-07/run.csv") + runs("sidecar/2026-05-07/run.log")
    assert (run.result.status, round(run.result.measurements[0].value, 2)) == (Status.OK, 60.03)
    for name in ("meta/2026-08-10/run.meta", "server-log/2026-05-05/llama-server.log"):
        with pytest.raises(UnrecognisedError):
            runs(name)
    benchy = found(runs("benchy-concurrency.md"))
    assert benchy["pp1024 concurrency=1", "tokens_per_s"] == 11792.96
    assert [benchy["tg1024 concurrency=5", f"tokens_per_s{end}"] for end in ("", "_req")] == [129.65, 30.34]
    vllm = {metric: round(value, 2) for (_, metric), value in found(runs("vllm-serve.json")).items()}
    assert (vllm["tokens_per_s"], vllm["ttft_ms"]) == (283.44, 748.93)
    batched = [run.result for run in runs("dgx-spark.md") if run.result.job.suite == "imported"]
    assert [(result.job.model.name, result.fingerprint.build) for result in batched] == [
        (f"ggml-org/gpt-oss-{size}-GGUF", "11fb327bf") for size in ("20b", "120b")
    ]
