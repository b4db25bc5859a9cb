"""Flags, parsers and memory sizes against llama.cpp itself."""

import functools
import subprocess

import pytest

from gpubench_ops.llama.dialect import COMPLETION_PROGRAMS, bench_arguments, completion_arguments
from gpubench_ops.llama.gguf.metadata import read_metadata
from gpubench_ops.llama.logs import facts as log_facts
from gpubench_ops.llama.logs.bench_output import parse_bench
from gpubench_ops.llama.logs.buffers import parse_buffers
from gpubench_ops.llama.logs.devices import used_devices
from gpubench_ops.llama.logs.failures import classify
from gpubench_ops.llama.memory.layout import memory_layout
from gpubench_ops.llama.memory.prediction import predict
from gpubench_ops.llama.memory_sizes import RunShape, model_mib
from gpubench_ops.records import Status
from tests.llama.gguf_models import KINDS, write_model

pytestmark = pytest.mark.llama

BUILDS = ("5649", "7423", "9222", "current")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {kind: write_model(kind, folder) for kind in (*KINDS, "gdn")}


def run(*command):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, **pipes, errors="replace", timeout=120)
    return done.stdout, done.returncode


@functools.cache
def help_text(program):
    return run(program, "--help")[0]


def complete(bin_dir, model, *more, **settings):
    program = next(bin_dir / name for name in COMPLETION_PROGRAMS if (bin_dir / name).exists())
    arguments = completion_arguments(help_text(program), model=str(model), gpu=False, **settings)
    for _ in range(5):  # it can exit before its logging thread has written the last lines
        log, exit_code = run(program, *arguments, "--threads", "1", *more)
        if exit_code or "load time" in log:
            break
    return log, exit_code


@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("tests", [["pp8", "pp16", "tg2"], ["pp4+tg2 @ d8"]])
def test_bench_runs_exactly_the_tests_asked_for(llama_builds, models, build, tests):
    program = llama_builds[build] / "llama-bench"
    params = {"n_ubatch": 4096, "flash_attn": 1, "type_k": "q8_0", "type_v": "q8_0"}
    settings = {"tests": tests, "repetitions": 2, "params": params | {"n_threads": 1}, "verbose": True}
    arguments = bench_arguments(help_text(program), model=str(models["grouped"]), gpu=False, **settings)
    log, exit_code = run(program, *arguments)
    assert classify(log, exit_code) == (Status.OK, None)
    rows = parse_bench(log)
    assert [row.test for row in rows] == tests
    for row in rows:
        assert (params | {"n_batch": 4096, "n_gpu_layers": 0}).items() <= row.params.items()
        assert row.params.get("use_mmap") == 0 or row.params["load_mode"] == "none"
        assert len(row.samples) == 2
    assert used_devices(log) == []


@pytest.mark.parametrize("build", BUILDS)
def test_completion_exits_with_a_load_time(llama_builds, models, build):
    log, exit_code = complete(llama_builds[build], models["shards"], context=512)
    assert classify(log, exit_code) == classify(log, None) == (Status.OK, None)
    assert log_facts.load_time_s(log) > 0
    assert "CPU_Mapped" not in log


@pytest.mark.parametrize("build", BUILDS)
def test_real_failures(llama_builds, models, build):
    # llama-completion logs from a thread, and can exit before it has written why.
    def status(model, *more):
        arguments = ("-m", model, "-p", "0", "-n", "1", "-r", "1", "-t", "1", "-v", *more)
        return classify(*run(llama_builds[build] / "llama-bench", *arguments))[0]

    assert status(models["grouped"], "--no-such-flag") == Status.UNSUPPORTED
    assert status(models["grouped"].with_name("absent.gguf")) == Status.ENVIRONMENT_ERROR
    assert status(models["gdn"]) == (Status.UNSUPPORTED if build in ("5649", "7423") else Status.OK)
    assert classify(*complete(llama_builds[build], "m", "--no-such-flag", context=1))[0] == Status.UNSUPPORTED


@pytest.mark.parametrize("build", ["9222", "current"])
@pytest.mark.parametrize("kind", [*KINDS, "gdn"])
@pytest.mark.parametrize(
    "shape", [RunShape(20000, 300), RunShape(9000, 1024, "q4_0", 3)], ids=["f16", "q4_0"]
)
def test_predicted_buffers_are_those_that_llama_cpp_prints(llama_builds, models, build, kind, shape):
    params = {"n_ubatch": shape.n_ubatch, "type_k": shape.kv_type, "type_v": shape.kv_type}
    settings = {"context": shape.context, "params": params}
    log, exit_code = complete(llama_builds[build], models[kind], "-np", str(shape.sequences), **settings)
    assert classify(log, exit_code) == (Status.OK, None)
    layout = memory_layout(read_metadata(models[kind]))
    printed, predicted = parse_buffers(log), predict(layout, shape)
    assert predicted.kv_mib + predicted.recurrent_mib > 1
    assert predicted.kv_mib == pytest.approx(printed.get("host_kv_mib", 0), abs=0.011)
    assert predicted.recurrent_mib == pytest.approx(printed.get("host_recurrent_mib", 0), abs=0.011)
    assert model_mib(layout, shape, on_gpu=False) == pytest.approx(printed["host_model_mib"], abs=0.011)
