"""Files from a real compiler and linker, stamped as llama.cpp stamps its own."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpubench_ops.llama.programs import Programs
from gpubench_ops.llama.stamp import ELF, without_stamp
from tests.llama.compiled_install import cc, library

BENCH = ("llama-bench",)


def build(folder, commit, number, *, shader="1, 2, 3", server=0, flags=()):
    stamp = f'int LLAMA_BUILD_NUMBER = {number}; const char *LLAMA_COMMIT = "{commit}"; int threads = 4;'
    library(folder / "libllama.so.0", stamp, "-Wl,--build-id", *flags)
    (folder / "libllama.so.0").rename(folder / f"libllama.so.0.0.{number}")
    (folder / "libllama.so.0").symlink_to(f"libllama.so.0.0.{number}")
    library(folder / "libggml-vulkan.so", f"const unsigned char shader[] = {{{shader}}};", *flags)
    cc("int main(void) { return 0; }", folder / "llama-bench", *flags)
    cc(f"int main(void) {{ return {server}; }}", folder / "llama-server", *flags)
    return folder


def id_of(folder, commit, programs=BENCH, setup="gcc"):
    found = Programs.read(folder, commit, setup)
    return found and found.id_for(programs)


@pytest.mark.parametrize("flags", [(), ("-O3", "-s")])
def test_the_stamp_does_not_count_and_one_byte_of_a_shader_does(tmp_path, flags):
    old = id_of(build(tmp_path / "old", "0123abc", 9, flags=flags), "0123abc" + "0" * 33)
    assert old and id_of(build(tmp_path / "docs", "4567def", 10000, flags=flags), "4567def") == old
    assert id_of(tmp_path / "docs", None) != old
    assert id_of(tmp_path / "docs", "4567def", setup="clang") != old
    assert id_of(build(tmp_path / "slow", "89abcde", 11, shader="1, 2, 4", flags=flags), "89abcde") != old


def test_a_program_counts_only_where_it_runs_and_any_other_file_always(tmp_path):
    old, new = build(tmp_path / "old", "0123abc", 1), build(tmp_path / "new", "0123abc", 1, server=1)
    assert id_of(old, None) == id_of(new, None)
    assert id_of(old, None, ["llama-server"]) != id_of(new, None, ["llama-server"])
    assert id_of(old, None, ["llama-perplexity"]) is None
    (new / "kernels").mkdir()
    (new / "kernels/matmul.cl").write_text("kernel void f() {}")
    assert id_of(old, None) != id_of(new, None)


def test_nothing_is_known_of_a_script_or_a_broken_link(tmp_path):
    old = build(tmp_path / "old", "0123abc", 1)
    new = shutil.copytree(old, tmp_path / "new", symlinks=True)
    (old / "llama-bench").write_text('#!/bin/sh\nexec "$(dirname "$0")/../real" "$@"\n')
    (new / "libllama.so.0.0.1").unlink()
    assert (id_of(old, None), id_of(new, None)) == (None, None)


@pytest.fixture(scope="module")
def stamped(tmp_path_factory):
    return (build(tmp_path_factory.mktemp("build"), "0123abc", 0x01010101) / "libllama.so.0").read_bytes()


def test_only_the_commit_the_number_and_the_build_id_are_blanked(stamped):
    blanked = without_stamp(stamped, "0123abc")
    assert b"0123abc" not in blanked and b"\1\1\1\1" not in blanked
    assert sum(a != b for a, b in zip(stamped, blanked, strict=True)) <= 7 + 4 + 36


@given(st.data())
def test_a_damaged_file_is_read_without_an_error(stamped, data):
    at = data.draw(st.integers(len(ELF), 64) | st.integers(len(stamped) - 2000, len(stamped)))
    damaged = stamped[:at] + data.draw(st.binary(max_size=8)) + stamped[at + data.draw(st.integers(0, 8)) :]
    assert len(without_stamp(damaged, "0123abc")) == len(damaged)
