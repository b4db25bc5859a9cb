"""What a result says of an environment's own llama.cpp and its libraries, whether or not it starts."""

import pytest

from gpubench_ops.analysis.attribution import changed_fields
from gpubench_ops.records import Status
from gpubench_ops.records.libraries import library_changes
from gpubench_ops.runner.measuring import measure
from tests.llama.compiled_install import (
    NEW,
    OLD,
    adding,
    compile_install,
    control,
    libraries,
    library,
    one_test,
    ran,
    write_wrappers,
)
from tests.llama_jobs import set_gpus

SEGFAULTS = (
    f"__attribute__((constructor)) void crash(void) {{ *(volatile int *) 0 = 1; }} {adding('math', 0)}"
)
BREAKAGES = {
    "changed": lambda path: library(path, SEGFAULTS),
    "missing": lambda path: path.unlink(),
    "unreadable": lambda path: path.write_text("cut short"),
}


@pytest.fixture
def job(gdn_model, tmp_path, monkeypatch):
    set_gpus(monkeypatch)
    return one_test(tmp_path / "opt", gdn_model)


def changed(old, new):
    return changed_fields(old.fingerprint.flat(), new.fingerprint.flat())


@pytest.mark.parametrize("how", BREAKAGES)
def test_a_broken_library_is_named_and_the_build_stays_the_same(how, job, tmp_path):
    compile_install(tmp_path / "opt", OLD, 1000)
    good = measure(job, tmp_path)
    BREAKAGES[how](tmp_path / "opt/lib/libmath.so.1")
    bad = measure(job, tmp_path)
    assert bad.status.is_failure and bad.fingerprint.build == OLD
    assert list(changed(good, bad)) == ["libraries"]
    assert library_changes(libraries(good), libraries(bad)) == f"libmath.so.1 {how}"
    assert ran(control(job, tmp_path)) == (OLD, 1000)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_new_build_that_never_starts_is_named_by_its_files(wrapped, job, tmp_path):
    prefix = tmp_path / ("real" if wrapped else "opt")
    search_path = "/nowhere" if wrapped else "$ORIGIN/../lib"
    if wrapped:
        write_wrappers(tmp_path / "opt/bin", prefix / "bin", first=f"export LD_LIBRARY_PATH={prefix}/lib")
    compile_install(prefix, OLD, 1000, search_path=search_path)
    good = measure(job, tmp_path)
    compile_install(prefix, NEW, 800, search_path=search_path, math=("libmath.so.1", SEGFAULTS))
    bad, again = measure(job, tmp_path), measure(job, tmp_path)
    assert bad.status is Status.CRASHED and bad.fingerprint.build.startswith("files-")
    assert list(changed(good, bad)) == ["build", "libraries"] and not changed(bad, again)
    assert library_changes(libraries(good), libraries(bad)) == "libmath.so.1 changed"


def test_a_build_without_a_commit_is_told_from_the_next_and_kept(job, tmp_path):
    compile_install(tmp_path / "opt", "unknown", 1000)
    old = measure(job, tmp_path)
    compile_install(tmp_path / "opt", "unknown", 800)
    assert list(changed(old, measure(job, tmp_path))) == ["build"]
    assert ran(control(job, tmp_path, old.fingerprint.build)) == ran(old)


def test_the_field_leaves_out_llama_cpp_and_the_driver(job, tmp_path):
    compile_install(tmp_path / "opt", OLD, 1000)
    library(tmp_path / "opt/lib/libcuda.so.1", "int driver;")
    linking = [f"-L{tmp_path}/opt/lib", "-Wl,--no-as-needed,-rpath,$ORIGIN", "-l:libcuda.so.1"]
    library(tmp_path / "opt/lib/libllama.so", adding("speed", 1000), *linking)
    names = [word.partition("=")[0] for word in libraries(measure(job, tmp_path)).split()]
    assert names == ["libc.so.6", "libmath.so.1", "libother.so"]
