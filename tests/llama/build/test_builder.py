import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpubench_ops.errors import InputError, JobFailed
from gpubench_ops.llama.build import builder as building
from gpubench_ops.llama.build import cache as build_cache
from gpubench_ops.llama.build.builder import Builder
from gpubench_ops.llama.build.source import resolve
from gpubench_ops.records import Environment, Place, Recipe, Source, Status
from tests.llama.tiny_source import CMAKE_LISTS, FILES, library, write_tree
from tests.needs import missing


@pytest.fixture
def tree(tmp_path):
    return write_tree(tmp_path / "my llama")


def builder(tree, *, backend="cpu", variables=None, **recipe):
    source = Source(path=tree)
    place = Place(variables=variables or {})
    environment = Environment(name="e", backend=backend, place=place, recipe=Recipe(source=source, **recipe))
    return Builder(environment, resolve(source), tree.parent / "logs")


def says(build):
    return subprocess.check_output([build.bin_dir / "llama-bench"], text=True).strip()


def failure_of(made, **keywords):
    with pytest.raises(JobFailed) as raised:
        made.ensure(**keywords)
    return raised.value


def only_these_tools(monkeypatch, folder, *names):
    """Leaves the basic commands and `names` on the PATH, and nothing beside Python."""
    folder.mkdir()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for name in ("sh", "env", "grep", "sed", "uname", "as", "ld", *names):
        (folder / name).symlink_to(shutil.which(name, path=path) or missing(name))
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(sys, "executable", str(folder / "python"))


def test_a_build_is_reused_and_runs_without_its_work_folder(tree, home):
    first, second = builder(tree), builder(tree)
    build = first.ensure()
    shutil.rmtree(home / "builds/work")
    assert [run.label for run in first.runs] == ["configure", "compile"]
    assert second.ensure() == build
    assert second.runs == []
    assert says(build) == "first OFF"


def test_a_changed_file_alone_is_compiled_and_the_older_build_stays(tree):
    old = builder(tree).ensure()
    write_tree(tree, {"src/llama.c": library("second")})
    new = builder(tree).ensure()
    assert (says(old), says(new)) == ("first OFF", "second OFF")
    assert (tree.parent / "logs/compile.log").read_text().count("Building C object") == 1


def test_a_commit_that_changes_a_default_is_built_with_it(tree):
    builder(tree).ensure()
    write_tree(tree, {"CMakeLists.txt": CMAKE_LISTS.replace('change" OFF', 'change" ON')})
    assert says(builder(tree).ensure()) == "first ON"


def test_options_inherited_flags_and_the_compiler_are_in_the_key(tree, tmp_path, monkeypatch):
    plain = builder(tree).ensure()
    fast = builder(tree, cmake={"GGML_FAST": "ON"}).ensure()
    assert (says(fast), fast.options) == ("first ON", "GGML_FAST=ON")
    assert builder(tree, variables={"GGML_VK_PERF_LOGGER": "1"}).ensure() == plain
    monkeypatch.setenv("CFLAGS", "-O1")
    flagged = builder(tree).ensure()
    assert "CFLAGS=-O1" in flagged.toolchain
    compiler = tmp_path / "newer c++"
    compiler.write_text("#!/bin/sh\necho c++ 99.1\n")
    compiler.chmod(0o755)
    newer = builder(tree, variables={"CXX": str(compiler)}).ensure()
    assert newer.toolchain.startswith("c++ 99.1")
    assert len({build.bin_dir for build in (plain, fast, flagged, newer)}) == 4


def test_a_new_gpu_needs_a_new_cuda_build_and_a_lost_one_does_not(tree, monkeypatch):
    def folder_with(*names):
        gpus = [SimpleNamespace(identity=SimpleNamespace(name=name)) for name in names]
        monkeypatch.setattr(building, "find_gpus", lambda: gpus)
        return builder(tree, backend="cuda", cmake={"CUDAToolkit_ROOT": "/unused"}).ensure().bin_dir

    assert folder_with("A100") == folder_with() != folder_with("H100")


def test_an_old_tree_builds_llama_cli(tree):
    shutil.rmtree(tree / "tools/completion")
    programs = {path.name for path in builder(tree).ensure().bin_dir.glob("llama-*")}
    assert programs == {"llama-bench", "llama-cli"}


def test_a_failed_build_names_the_error_keeps_its_log_and_is_not_repeated(tree):
    write_tree(tree, {"src/llama.c": "int broken = nonsense;\n"})
    first, again, retried = builder(tree), builder(tree), builder(tree)
    failure = failure_of(first)
    assert failure.status is Status.BUILD_FAILED
    assert "llama.c:1:14: error:" in failure.reason
    assert failure_of(again).reason == failure.reason
    assert [run.label for run in again.runs] == ["build"]
    for made in (first, again):
        assert "nonsense" in (tree.parent / "logs" / made.runs[-1].log).read_text()
    failure_of(retried, retry=True)
    assert [run.label for run in retried.runs] == ["configure", "compile"]
    write_tree(tree, {"src/llama.c": library("fixed")})
    assert says(builder(tree).ensure()) == "fixed OFF"


def test_a_failed_configure_names_the_error_and_not_what_is_optional(tree):
    write_tree(tree, {"CMakeLists.txt": CMAKE_LISTS + 'message(FATAL_ERROR "CUDA Toolkit not found")\n'})
    assert failure_of(builder(tree)).reason.endswith("(message): CUDA Toolkit not found")


def test_a_build_that_hangs_is_a_failed_build(tree):
    write_tree(tree, {"CMakeLists.txt": "execute_process(COMMAND sleep 600)\n" + CMAKE_LISTS})
    failure = failure_of(builder(tree, timeout_s=0.3))
    assert (failure.status, failure.reason) == (Status.BUILD_FAILED, "still running after 0.3 s")


def test_make_and_a_compiler_are_enough(tree, tmp_path, monkeypatch, home):
    only_these_tools(monkeypatch, tmp_path / "bin", "cmake", "make", "cc", "c++")
    assert says(builder(tree).ensure()) == "first OFF"
    assert list(home.glob("builds/work/*/build/Makefile"))
    assert not list((home / "builds/ccache").iterdir())


def test_ccache_keeps_its_files_in_the_state_folder(tree, home):
    if not shutil.which("ccache"):
        missing("ccache")
    builder(tree).ensure()
    assert list((home / "builds/ccache").rglob("stats"))


@pytest.mark.parametrize(
    ("tools", "backend", "words"),
    [
        (["cmake", "make"], "cpu", "this host has no C++ compiler."),
        (["c++"], "cpu", "has no cmake, no make or ninja."),
        (["cmake", "make", "c++"], "vulkan", "has no glslc (for vulkan)."),
    ],
)
def test_missing_tools_are_named(tree, tmp_path, monkeypatch, tools, backend, words):
    only_these_tools(monkeypatch, tmp_path / "bin", *tools)
    monkeypatch.delenv("VULKAN_SDK", raising=False)
    failure = failure_of(builder(tree, backend=backend))
    assert failure.status is Status.ENVIRONMENT_ERROR
    assert words in failure.reason


def stored(tmp_path, name, days_old):
    write_tree(tmp_path / "bin", {"llama-bench": "x" * 2**20})
    made = build_cache.Build(commit=name, options="", toolchain="", bin_dir=tmp_path / "bin", build_s=1)
    folder = build_cache.store(name, made).bin_dir.parent
    os.utime(folder, (time.time() - days_old * 86400,) * 2)
    return folder


def test_trimming_takes_the_least_recently_used_and_spares_what_alerts_need(tmp_path, monkeypatch):
    names = ["protected", "used-again", "old", "older-than-new", "new"]
    folders = [stored(tmp_path, name, 9 - index) for index, name in enumerate(names)]
    build_cache.protect({"protected"})
    build_cache.find("used-again")
    monkeypatch.setenv("GPUBENCH_BUILD_CACHE_GIB", str(4.5 / 1024))  # ccache has a quarter of it
    build_cache.trim()
    assert [folder.name for folder in folders if folder.exists()] == ["protected", "used-again", "new"]


def test_a_limit_too_small_still_leaves_the_newest_build(tree, monkeypatch):
    monkeypatch.setenv("GPUBENCH_BUILD_CACHE_GIB", "0.000001")
    old = builder(tree).ensure()
    write_tree(tree, {"src/llama.c": library("second")})
    assert says(builder(tree).ensure()) == "second OFF"
    assert not old.bin_dir.exists()


@pytest.mark.parametrize("damaged", ["build.json", "bin/llama-bench"])
def test_a_damaged_entry_is_not_used(tmp_path, damaged):
    folder = stored(tmp_path, "entry", 0)
    (folder / damaged).write_text("{") if damaged == "build.json" else (folder / damaged).unlink()
    assert build_cache.find("entry") is None


@pytest.mark.parametrize("setting", ["20GB", "7,5", "0", "-1", "nan", "inf"])
def test_a_bad_limit_is_named(monkeypatch, setting):
    monkeypatch.setenv("GPUBENCH_BUILD_CACHE_GIB", setting)
    with pytest.raises(InputError, match="GPUBENCH_BUILD_CACHE_GIB"):
        build_cache.limit_bytes()


@pytest.mark.parametrize(("cli", "switch"), [("llama-cli", "GGML_HIPBLAS"), ("main", "LLAMA_HIPBLAS")])
def test_a_tree_of_2024_gets_its_examples_its_libraries_and_its_own_option_names(tmp_path, cli, switch):
    lists = f"""cmake_minimum_required(VERSION 3.14)
project(llama.cpp C)
option({switch} "" OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${{CMAKE_BINARY_DIR}}/bin)
add_library(llama SHARED llama.c)
target_compile_definitions(llama PRIVATE FAST="${{{switch}}}")
if (LLAMA_BUILD_EXAMPLES)
  set(TARGET {cli})
  foreach(name llama-bench ${{TARGET}})
    add_executable(${{name}} examples/llama-bench/main.c)
    target_link_libraries(${{name}} llama)
  endforeach()
endif()
"""
    files = {
        "CMakeLists.txt": lists,
        "llama.c": library("old"),
        "examples/llama-bench/main.c": FILES["tools/main.c"],
    }
    source = Source(path=write_tree(tmp_path / "tree", files))
    recipe = Recipe(source=source, cmake={"ROCM_PATH": "none"})
    build = Builder(
        Environment(name="e", backend="hip", recipe=recipe), resolve(source), tmp_path / "logs"
    ).ensure()
    shutil.rmtree(build.bin_dir.parents[2] / "work")
    assert subprocess.check_output([build.bin_dir / "llama-cli"], text=True) == "old ON\n"
