"""Kept copies: keep a build, upgrade the environment in place, and run the copy."""

import os
import shutil
import time

import pytest

from gpubench_ops.llama.build import cache
from gpubench_ops.llama.kept import has_copy
from gpubench_ops.records import Purpose, Status
from gpubench_ops.runner.measuring import measure
from tests import fake_llama
from tests.llama.compiled_install import (
    NEW,
    OLD,
    assert_refused,
    compile_install,
    control,
    one_test,
    ran,
    write_wrappers,
)
from tests.llama_jobs import set_gpus


@pytest.fixture
def job(gdn_model, tmp_path, monkeypatch):
    set_gpus(monkeypatch)
    return one_test(tmp_path / "opt", gdn_model)


def test_a_nightly_job_keeps_each_build_once_and_the_copy_outlives_an_upgrade(job, tmp_path, home):
    fake_llama.install(tmp_path / "opt/bin", build=OLD, pp=1000)
    measure(job.replace(purpose=Purpose.MANUAL), tmp_path)
    assert not has_copy(job.environment, OLD)
    measure(job, tmp_path)
    fake_llama.install(tmp_path / "opt/bin", build=OLD, pp=900)
    measure(job, tmp_path)
    fake_llama.install(tmp_path / "opt/bin", build=NEW, pp=800)
    assert ran(measure(job, tmp_path)) == (NEW, 800)
    assert ran(control(job, tmp_path)) == (OLD, 1000)
    assert sorted(map(cache.commit_of, home.glob("builds/kept/*"))) == [OLD, NEW]
    assert not has_copy(job.environment.replace(name="other"), OLD)


@pytest.mark.parametrize("search_path", ["$ORIGIN/../lib", "{}/opt/lib"])
@pytest.mark.parametrize("variable", [False, True])
def test_a_copy_runs_its_own_libraries(search_path, variable, job, tmp_path, monkeypatch):
    if variable:
        monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "opt/lib"))
    for build, speed in {OLD: 1000, NEW: 800}.items():
        compile_install(tmp_path / "opt", build, speed, search_path=search_path.format(tmp_path))
        assert ran(measure(job, tmp_path)) == (build, speed)
    assert ran(control(job, tmp_path)) == (OLD, 1000)


def test_a_copy_that_is_missing_damaged_or_does_not_start_is_refused(job, tmp_path, home):
    compile_install(tmp_path / "opt", OLD, 1000)
    assert_refused(control(job, tmp_path), f"has no kept copy of {OLD}")
    measure(job, tmp_path)
    (files,) = home.glob("builds/kept/*/bin/files")
    assert {path.name for path in files.glob("lib*")} == {"libllama.so", "libggml-vulkan.so"}
    (files / "libllama.so").rename(tmp_path / "aside")
    assert_refused(control(job, tmp_path), "opt/lib/libllama.so, from outside itself")
    (tmp_path / "aside").rename(files / "libllama.so")
    (tmp_path / "opt/lib/libother.so").unlink()
    shutil.rmtree(files.parents[1] / "libraries")
    assert_refused(control(job, tmp_path), "does not start: llama-bench: exit code 127")


def test_a_backend_from_a_fixed_folder_is_only_a_warning_and_only_once(job, tmp_path, home, caplog):
    compile_install(tmp_path / "opt", OLD, 1000, backend=tmp_path / "opt/lib/libggml-vulkan.so")
    assert ran(measure(job, tmp_path)) == ran(measure(job, tmp_path)) == (OLD, 1000)
    assert caplog.text.count("libggml-vulkan.so, from outside itself") == 1
    assert list(home.glob("builds/kept/*")) == []


@pytest.mark.parametrize("names", [fake_llama.FLAGS, ["llama-bench"]])
def test_a_wrapper_that_leads_to_the_upgrade_gives_no_number(names, job, tmp_path):
    write_wrappers(tmp_path / "opt/bin", fake_llama.install(tmp_path / "real", build=OLD), names)
    measure(job, tmp_path)
    fake_llama.install(tmp_path / "real", build=NEW)
    result = control(job, tmp_path)
    assert (result.status, {m.value for m in result.measurements}) == (Status.ENVIRONMENT_ERROR, {None})
    assert result.detail == f"the kept copy of {OLD} reports the build {NEW}"


def test_a_wrapper_around_a_compiled_program_is_not_kept(job, tmp_path, caplog):
    compile_install(tmp_path / "real", OLD, 1000)
    write_wrappers(tmp_path / "opt/bin", tmp_path / "real/bin")
    assert ran(measure(job, tmp_path)) == (OLD, 1000)
    assert not has_copy(job.environment, OLD) and "from outside itself" in caplog.text


def test_keeping_a_copy_trims_the_old_ones_that_nothing_needs(job, tmp_path, home, monkeypatch):
    def keep(build):
        fake_llama.install(tmp_path / "opt/bin", build=build)
        measure(job, tmp_path)

    for build in ("protected", "used", "unused"):
        keep(build)
    for entry in home.glob("builds/kept/*"):
        os.utime(entry, (time.time() - 3 * 86400,) * 2)
    cache.protect({"protected"})
    control(job, tmp_path, "used")
    monkeypatch.setenv("GPUBENCH_BUILD_CACHE_GIB", "0.000001")
    keep("new")
    assert sorted(map(cache.commit_of, home.glob("builds/kept/*"))) == ["new", "protected", "used"]


def test_a_copy_of_an_earlier_release_runs_and_gains_its_libraries(job, tmp_path, home):
    compile_install(tmp_path / "opt", OLD, 1000)
    measure(job, tmp_path)
    (entry,) = home.glob("builds/kept/*")
    (entry / "contents.json").unlink()
    shutil.rmtree(entry / "libraries")
    assert ran(control(job, tmp_path)) == (OLD, 1000)
    measure(job, tmp_path)
    shutil.rmtree(tmp_path / "opt")
    assert ran(control(job, tmp_path)) == (OLD, 1000)
