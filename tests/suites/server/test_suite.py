"""The server suite, on a fake llama-server whose speed and faults are set, and on real builds."""

import itertools
import operator

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.llama.memory.sweep import read_sweep
from gpubench_ops.quality import gate
from gpubench_ops.records import Status
from gpubench_ops.runner import llama_runs
from gpubench_ops.runner.measuring import measure
from gpubench_ops.runner.registry import all_suites
from gpubench_ops.runner.server_client import Client, Reply
from gpubench_ops.runner.suite import Case
from gpubench_ops.suites.server.traffic import percentile
from tests import fake_llama
from tests.llama.tiny_source import write_tree
from tests.llama_jobs import IdleGpu, job_for, run_suite, set_gpus

SMALL = {"prompt": 40, "generation": 6, "requests": 2, "first_turns": (192,), "threads": 1}
SMALL |= {"soak_requests": None}


@pytest.fixture
def serve(tmp_path, gdn_model):
    def run(settings=None, **behaviour):
        programs = fake_llama.install(tmp_path / "bin", **{"devices": "", "pp": 4000, "tg": 200} | behaviour)
        result = run_suite("server", programs, gdn_model, tmp_path / "out", **SMALL | (settings or {}))
        assert not [p for p in psutil.Process().children(recursive=True) if "llama-server" in p.cmdline()]
        return result

    return run


def found(result, metric, **params):
    return [m for m in result.measurements if m.metric == metric and params.items() <= m.params.items()]


def only(job, metric):
    return job.replace(points=tuple(point for point in job.points if point.metric == metric))


def test_it_keeps_each_requests_latency_at_each_concurrency(serve):
    result = serve({"repeats": 2})
    assert (result.status, gate.quarantine([result])) == (Status.OK, {})
    for concurrency, requests in ((1, 2), (4, 8)):
        (first_token,) = found(result, "ttft_ms", concurrency=concurrency)
        assert [len(process) for process in first_token.samples] == [requests] * 2
        assert first_token.value >= 10  # 40 tokens at 4,000 a second
    assert [m.value for m in found(result, "cache_reuse_pct")] == [75]  # 192 of 256


def test_the_guard_of_host_memory_is_told_of_every_request(serve, monkeypatch):
    told, sent, respond = [], [], Client._response

    def response(client, path, body=None):
        sent.extend([len(body["prompt"]) + body["n_predict"]] if path == "/completion" else [])
        return respond(client, path, body)

    monkeypatch.setattr(Client, "_response", response)
    monkeypatch.setattr(llama_runs, "why_llama_is_too_large", lambda *given: told.extend(given[-1]))
    result = serve()
    assert result.status is Status.OK
    # A cold build's first server gives no value.
    assert result.runs[0].label == "warm-up" and not any(0 in m.runs for m in result.measurements)
    assert len(sent) <= len(told) <= len(sent) + 2  # one for each process
    assert all(map(operator.le, sorted(sent, reverse=True), sorted(told, reverse=True)))


def test_latencies_follow_vllms_definitions():
    reply = Reply((0.5, 0.6, 0.9, 0.9), generated=3, prompt_tokens=8, processed=8)
    assert (reply.ttft_ms, reply.tpot_ms, *reply.gaps_ms) == pytest.approx((500, 200, 100, 300))


@given(st.lists(st.floats(0, 1e4), min_size=1, max_size=50))
def test_the_tail_is_numpys(values):
    assert percentile(values, 99) == pytest.approx(np.percentile(values, 99))


def test_a_lost_cache_is_measured_as_none_reused(serve):
    assert [m.value for m in found(serve(cache="lost"), "cache_reuse_pct")] == [0]


def test_garbage_beside_other_requests_is_wrong_output(serve):
    judged = {m.test: m.status for m in found(serve(wrong="beside"), "plausible_pct")}
    assert judged == {"greedy-alone": Status.OK, "greedy-beside-others": Status.WRONG_OUTPUT}


@pytest.mark.parametrize(
    ("fault", "when", "status", "said"),
    [
        ("hang", "server", Status.TIMEOUT, "still loading"),
        ("hang", "request 6", Status.TIMEOUT, "still answering"),
        ("out_of_memory", "server", Status.OUT_OF_MEMORY, "exited while loading"),
        ("crash", "request 6", Status.CRASHED, "llama-server"),
        ("device_lost", "request 6", Status.DEVICE_LOST, "DeviceLost"),
        ("refuse", "request 6", Status.NO_RESULT, "status 500"),
        ("short", "request 6", Status.NO_RESULT, "5 tokens, not the 6"),
    ],
)
def test_a_fault_is_a_stored_failure_and_the_server_is_ended(serve, fault, when, status, said):
    result = serve({"timeout_s": 3} if fault == "hang" else {}, fault=fault, fault_when=when)
    assert result.status is status
    assert said in result.detail
    assert all(m.value is None for m in found(result, "tokens_per_s"))


def test_a_server_that_listens_out_of_reach_is_not_waited_for(serve, monkeypatch):
    monkeypatch.setattr("gpubench_ops.runner.server_session._EXIT_WAIT_S", 0.1)
    result = serve({"timeout_s": 60}, fault="elsewhere", fault_when="never")
    assert (result.status, "cannot be reached" in result.detail) == (Status.ENVIRONMENT_ERROR, True)


def test_a_crash_of_the_second_process_is_not_hidden_by_the_first(serve, tmp_path):
    result = serve(
        {"repeats": 2}, fault="crash", fault_when="request 6", fault_calls="2", calls=tmp_path / "calls"
    )
    assert result.status is Status.CRASHED


def test_an_apus_tokens_per_joule_are_marked_as_the_whole_chips(tmp_path, gdn_model, monkeypatch):
    apu = IdleGpu()
    apu.power_includes_cpu, apu.energy_j = True, itertools.count(step=10).__next__
    set_gpus(monkeypatch, apu)
    job = job_for(
        "server", fake_llama.install(tmp_path / "bin", tg=500), gdn_model, backend="vulkan", **SMALL
    )
    result = measure(only(job, "tokens_per_j"), tmp_path / "out")
    assert [m.marks for m in result.measurements] == [("whole chip",)] * 2


def test_speculation_adds_its_acceptance(tmp_path, gdn_model):
    job = job_for("server", fake_llama.install(tmp_path / "bin", devices="", tg=500), gdn_model, **SMALL)
    case = all_suites()["server"].under(Case(job.model, job.points), {"spec_type": "ngram-mod"})
    result = measure(job.replace(points=case.points, flags=case.flags), tmp_path / "out")
    assert [m.value for m in found(result, "draft_accepted_pct")] == [70, 70]


@pytest.mark.parametrize("build", ["9222", "current"])
def test_a_real_server_reuses_a_hybrid_models_cache_and_calibrates_memory(
    llama_builds, gdn_model, tmp_path, build
):
    result = run_suite("server", llama_builds[build], gdn_model, tmp_path, **SMALL)
    assert result.status is Status.OK, result.detail
    assert found(result, "cache_reuse_pct")[0].value > 70
    assert result.facts["buffers"][0]["host_kv_mib"] > 0
    assert (result.facts.get("reserved_outputs") is not None) == (build == "current")
    assert read_sweep(result).calibration.first.server


@pytest.mark.parametrize(
    ("build", "where"), [("9222", "variables"), ("current", "variables"), ("current", "file")]
)
def test_the_settings_of_the_users_own_server_do_not_lock_us_out(
    llama_builds, gdn_model, tmp_path, build, where
):
    theirs = {
        "LLAMA_API_KEY": "theirs-4711",
        "LLAMA_ARG_API_PREFIX": "/llama",
        "LLAMA_ARG_SSL_KEY_FILE": "/none/key.pem",
        "LLAMA_ARG_SSL_CERT_FILE": "/none/cert.pem",
    }
    write_tree(tmp_path, {"llama.cpp/config.ini": "[*]\napi-key = theirs-4711\napi-prefix = /llama\n"})
    variables = theirs if where == "variables" else {"XDG_CONFIG_HOME": str(tmp_path)}
    job = job_for("server", llama_builds[build], gdn_model, variables=variables, **SMALL)
    result = measure(only(job, "cache_reuse_pct"), tmp_path / "out")
    assert result.status is Status.OK, result.detail
    stored = "".join(path.read_text(errors="replace") for path in tmp_path.glob("out/*/*"))
    assert "2 keys loaded" in stored and "theirs-4711" not in stored
    assert result.runs[0].command[-2:] == ("--api-key", "***")
