"""Which libraries a kept copy runs with. Each adds its own share to the speed, so the number shows which ran."""

import os
import time

import pytest

from gpubench_ops.llama.build import cache
from gpubench_ops.llama.kept import has_copy
from gpubench_ops.records.libraries import library_changes
from gpubench_ops.runner.measuring import measure
from tests.llama.compiled_install import (
    NEW,
    OLD,
    adding,
    assert_refused,
    compile_install,
    control,
    libraries,
    library,
    one_test,
    ran,
)
from tests.llama_jobs import set_gpus

# As MKL and rocBLAS do, it looks beside itself for the rest, and only once it has work.
IN_PARTS = """#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
int math(void) {
  Dl_info self; char path[4096]; int tuned;
  dladdr(math, &self);
  char *folder = dirname(realpath(self.dli_fname, 0));
  sprintf(path, "%s/math/tuning/gfx1151", folder); fscanf(fopen(path, "r"), "%d", &tuned);
  sprintf(path, "%s/%s", folder, "libkernels.so.1");
  return tuned + ((int (*)(void)) dlsym(dlopen(path, RTLD_NOW), "kernel"))();
}"""


@pytest.fixture
def opt(tmp_path):
    return tmp_path / "a prefix"


@pytest.fixture
def job(gdn_model, opt, monkeypatch):
    set_gpus(monkeypatch)
    return one_test(opt, gdn_model)


def math(version, share):
    return f"libmath.so.{version}", adding("math", share)


def test_a_copy_runs_with_todays_libraries_wherever_they_have_moved(job, opt, tmp_path):
    compile_install(opt, OLD, 1000, math=math(1, 10))
    before = measure(job, tmp_path)
    compile_install(tmp_path / "newer", NEW, 800, math=math(1, 20))
    job = job.replace(environment=job.environment.replace(bin_dir=str(tmp_path / "newer/bin")))
    new, old = measure(job, tmp_path), control(job, tmp_path)
    assert (ran(new), ran(old)) == ((NEW, 820), (OLD, 1020))
    assert libraries(old) == libraries(new)
    assert library_changes(libraries(before), libraries(old)) == "libmath.so.1 changed"


def test_only_a_missing_library_is_the_copys_own_and_it_has_all_its_parts(job, opt, tmp_path):
    compile_install(opt, OLD, 1000, math=("libmath.so.1", IN_PARTS), other=1)
    library(opt / "lib/libkernels.so.1", adding("kernel", 10))
    (opt / "lib/math/tuning").mkdir(parents=True)
    (opt / "lib/math/tuning/gfx1151").write_text("30")
    assert ran(measure(job, tmp_path)) == (OLD, 1041)
    compile_install(opt, NEW, 800, math=math(2, 20), other=2)
    new, old = measure(job, tmp_path), control(job, tmp_path)
    assert (ran(new), ran(old)) == ((NEW, 822), (OLD, 1042))
    assert library_changes(libraries(old), libraries(new)) == "libmath.so.1 replaced by libmath.so.2"


@pytest.mark.parametrize("search_path", ["$ORIGIN/../lib", "{}/lib"])
def test_a_library_that_lost_a_symbol_brings_all_of_the_copys_own(
    search_path, gdn_model, tmp_path, monkeypatch
):
    set_gpus(monkeypatch)
    job, opt = one_test(tmp_path / "opt", gdn_model), tmp_path / "opt"
    compile_install(opt, OLD, 1000, math=math(1, 10), other=1, search_path=search_path.format(opt))
    before = measure(job, tmp_path)
    assert ran(control(job, tmp_path)) == (OLD, 1011)
    library(opt / "lib/libmath.so.1", adding("renamed", 20))
    library(opt / "lib/libother.so", adding("other", 2))
    measure(job, tmp_path)
    old = control(job, tmp_path)
    assert (ran(old), libraries(old)) == ((OLD, 1011), libraries(before))


def test_the_kept_libraries_are_the_last_that_the_build_ran_with(job, opt, tmp_path):
    compile_install(opt, OLD, 1000, math=math(1, 10))
    measure(job, tmp_path)
    library(opt / "lib/libmath.so.1", adding("math", 20))
    measure(job, tmp_path)
    compile_install(opt, OLD, 900, math=math(2, 30))  # the same commit, built again
    measure(job, tmp_path)
    assert ran(control(job, tmp_path)) == (OLD, 1020)


def test_a_dynamic_backend_whose_runtime_is_replaced_is_not_silently_left_out(job, opt, tmp_path):
    def install(build, runtime, source):
        compile_install(opt, build, 1000, backend="$ORIGIN/libggml-hip.so")
        library(opt / "lib" / runtime, source)
        linking = [f"-L{opt}/lib", f"-l:{runtime}", "-Wl,-rpath,$ORIGIN/../lib"]
        library(
            opt / "bin/libggml-hip.so", f"int {build}(void); int run(void) {{ return {build}(); }}", *linking
        )
        return libraries(measure(job, tmp_path))

    first = install(OLD, "libamdhip64.so.6", adding(OLD, 0))
    assert "libamdhip64.so.6=" in first
    for runtime in ("libamdhip64.so.7", "libamdhip64.so.6"):
        assert install(NEW, runtime, adding(NEW, 0)) != first
        assert libraries(control(job, tmp_path)) == first


def test_libraries_are_stored_once_and_within_their_share_of_the_limit(
    job, opt, tmp_path, home, monkeypatch, caplog
):
    def install(build, version):
        compile_install(
            opt,
            build,
            1000,
            math=(f"libmath.so.{version}", f"char large[3 << 20] = {{1}}; {adding('math', 0)}"),
        )
        measure(job, tmp_path)
        return round(cache.sweep_libraries() / 2**20)

    def days_pass():
        for path in (*home.glob("builds/kept/*"), *home.glob("builds/failed/*")):
            os.utime(path, (time.time() - 3 * 86400,) * 2)

    monkeypatch.setenv("GPUBENCH_BUILD_CACHE_GIB", str(14 / 1024))
    assert [install("one", 1), install("two", 1), install("three", 2)] == [3, 3, 6]
    assert install("four", 3) == 6
    assert has_copy(job.environment, "four") and "raise GPUBENCH_BUILD_CACHE_GIB" in caplog.text
    days_pass()
    cache.protect({"two"})
    assert install("four", 3) == 6
    install("five", 4)
    assert [ran(control(job, tmp_path, build))[1] for build in ("two", "four")] == [1000, 1000]
    assert_refused(control(job, tmp_path, "three"), "libmath.so.2: cannot open shared object file")
    days_pass()
    cache.protect(set())
    monkeypatch.setenv("GPUBENCH_BUILD_CACHE_GIB", str(1 / 1024))
    cache.trim()
    assert list(cache.library_store().iterdir()) == []
