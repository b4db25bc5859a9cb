import mmap
import shutil
from types import SimpleNamespace

import psutil
import pytest

from gpubench_ops.host import page_cache
from gpubench_ops.llama.logs.facts import load_time_s
from gpubench_ops.records import Status
from gpubench_ops.runner.bench import Bench
from tests import fake_llama
from tests.llama.gguf_models import write_model
from tests.llama_jobs import outcomes, run_suite, set_gpus


@pytest.fixture
def model(gdn_model, tmp_path):
    """A copy, since evicting a file that other tests share would slow them."""
    copy = shutil.copy(gdn_model, tmp_path / "model.gguf")
    page_cache.evict([copy])
    if page_cache.cached_share([copy]) > 0.05:
        pytest.skip("the temporary folder is in memory")
    return copy


@pytest.fixture
def load(model, tmp_path, monkeypatch):
    set_gpus(monkeypatch)

    def run(repeats=2, **faults):
        programs = fake_llama.install(tmp_path / "bin", calls=tmp_path / "calls", **faults)
        return run_suite("load_time", programs, model, tmp_path, backend="vulkan", repeats=repeats)

    return run


@pytest.mark.llama
@pytest.mark.parametrize("build", ["5649", "7423", "9222", "current"])
def test_a_real_build_is_timed_cold_and_warm_with_every_log(build, llama_builds, model, tmp_path):
    model = write_model("shards", tmp_path)  # the older builds have no GDN
    result = run_suite("load_time", llama_builds[build], model, tmp_path, repeats=2, context=64)
    assert result.status is Status.OK, result.detail
    assert result.fingerprint.model_hash
    found = {(m.test, m.metric): m for m in result.measurements}
    for state in ("cold", "warm"):
        loads = found[state, "load_s"]
        runs = [result.runs[index] for index in loads.runs]
        assert [run.label for run in runs] == [f"{state} 1", f"{state} 2"]
        logged = [load_time_s((tmp_path / result.id / run.log).read_text(errors="replace")) for run in runs]
        assert [sample for (sample,) in loads.samples] == logged
        assert 0 < loads.value < found[state, "wall_s"].value
        assert found[state, "peak_ram_mib"].status is Status.OK


@pytest.mark.llama
def test_a_build_too_old_for_the_model_says_so(llama_builds, model, tmp_path):
    result = run_suite("load_time", llama_builds["5649"], model, tmp_path)
    assert result.status is Status.UNSUPPORTED
    assert "qwen35" in result.detail
    assert {m.value for m in result.measurements} == {None}


def test_each_load_starts_in_its_cache_state_even_when_it_is_repeated(model, tmp_path, monkeypatch):
    set_gpus(monkeypatch)
    fake = fake_llama.install(
        tmp_path / "fake", calls=tmp_path / "calls", fault="cut_log", fault_calls="1,3,6"
    )
    spy = tmp_path / "bin" / "llama-completion"
    spy.parent.mkdir()
    # Like llama.cpp, it reads the whole model, and so leaves it in the cache.
    spy.write_text(
        f'#!/bin/sh\n[ "$1" = --model ] && cat "$2" >/dev/null\nexec {fake}/llama-completion "$@"\n'
    )
    spy.chmod(0o755)
    shares = []
    run = Bench.run

    def watched(bench, argv, **options):
        shares.append((options["label"], round(page_cache.cached_share([model]))))
        return run(bench, argv, **options)

    monkeypatch.setattr(Bench, "run", watched)
    result = run_suite("load_time", spy.parent, model, tmp_path, backend="vulkan", repeats=2)
    assert shares[2:] == [("cold 1", 0)] * 2 + [("cold 2", 0)] + [("warm 1", 1)] * 2 + [("warm 2", 1)]
    assert {result.status, *(run.status for run in result.runs)} == {Status.OK}
    assert [m.runs for m in result.measurements if m.metric == "wall_s"] == [(3, 4), (6, 7)]


def test_a_program_that_never_gives_a_load_time_gives_no_number(load):
    result = load(fault="cut_log")
    assert result.status is Status.NO_RESULT
    assert {m.value for m in result.measurements} == {None}


def test_the_command_is_the_promised_one(load, tmp_path):
    load(repeats=1)
    command = " ".join(fake_llama.calls(tmp_path / "calls")[-1])
    for part in ("--prompt Hello --n-predict 1", "--flash-attn on", "--load-mode none", "--n-gpu-layers 999"):
        assert part in command


def test_warm_is_skipped_for_a_model_larger_than_memory(load, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1, total=2**30))
    result = load()
    assert result.status is Status.OK
    assert outcomes(result, "load_s") == {"cold": 1.5, "warm": Status.OK}
    assert "larger than the free memory" in result.measurements[-1].reason


def test_warm_is_dropped_if_loading_pushes_the_model_out(load, model, monkeypatch):
    run = Bench.run

    def evicting(bench, argv, **options):
        page_cache.evict([model])
        return run(bench, argv, **options)

    monkeypatch.setattr(Bench, "run", evicting)
    result = load()
    assert outcomes(result, "load_s") == {"cold": 1.5, "warm": Status.OK}
    assert "stays cached" in result.measurements[-1].reason


def test_cold_is_skipped_while_another_process_maps_the_model(load, model):
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        mapped.read()
        result = load()
    assert outcomes(result, "load_s") == {"cold": Status.OK, "warm": 1.5}
    assert "another process maps it" in result.measurements[0].reason


def test_cold_is_skipped_on_zfs(load, tmp_path, monkeypatch):
    mounts = [
        SimpleNamespace(mountpoint=str(tmp_path), fstype="zfs"),
        SimpleNamespace(mountpoint="/", fstype="ext4"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert outcomes(load(), "load_s") == {"cold": Status.OK, "warm": 1.5}


def test_a_crash_keeps_the_earlier_repeats_and_the_other_state(load):
    result = load(fault="crash", fault_calls="3")
    assert result.status is Status.CRASHED
    loads = [(m.test, m.status, len(m.samples)) for m in result.measurements if m.metric == "load_s"]
    assert loads == [("cold", Status.OK, 1), ("cold", Status.CRASHED, 0), ("warm", Status.OK, 2)]
