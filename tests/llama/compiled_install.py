"""A compiled llama.cpp for the real loader to work on. It takes its speed from its libraries, and becomes the fake."""

import shutil
import subprocess

from gpubench_ops.records import Purpose, Status
from gpubench_ops.runner.measuring import measure
from tests import fake_llama
from tests.llama_jobs import SMALL_GDN, job_for, outcomes

OLD, NEW = "aaaaaaa", "bbbbbbb"
ONE_TEST = SMALL_GDN | {"prompts": (8,), "generations": (), "sweep_ubatches": (), "kernel_prompt": None}
_PROGRAM = """#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
int speed(void), math(void), other(void);
int main(int argc, char **argv) {
  char text[20], fake[4096];
  if (*BACKEND) dlopen(BACKEND, RTLD_NOW);
  sprintf(text, "%d", speed() + other() + (argc > 2 ? math() : 0));
  setenv("FAKE_LLAMA_PP", text, 1); setenv("FAKE_LLAMA_BUILD", BUILD, 1);
  sprintf(fake, "%s%s", FAKE, strrchr(argv[0], '/'));
  return execv(fake, argv);
}"""


def cc(source, target, *flags):
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)
    subprocess.run(["cc", "-xc", "-", "-o", target, *flags], input=source, text=True, check=True)


def library(target, source, *flags):
    cc(source, target, "-shared", "-fPIC", f"-Wl,-soname,{target.name}", *flags)


def adding(function, number):
    """A library's source, whose function adds so many tokens a second."""
    return f"int {function}(void) {{ return {number}; }}"


def compile_install(
    prefix, build, speed, *, search_path="$ORIGIN/../lib", backend="", math=("libmath.so.1", None), other=0
):
    """Replaces all of `prefix`. `math` is the name and source of a library that only a measurement calls."""
    shutil.rmtree(prefix, ignore_errors=True)
    lib, fake = prefix / "lib", fake_llama.install(prefix.parent / "fake")
    library(lib / "libllama.so", adding("speed", speed))
    library(lib / math[0], math[1] or adding("math", 0))
    library(lib / "libother.so", adding("other", other))
    library(lib / "libggml-vulkan.so", "int backend;")
    texts = [f'-DBUILD="{build}"', f'-DFAKE="{fake}"', f'-DBACKEND="{backend}"']
    linking = [f"-L{lib}", "-lllama", f"-l:{math[0]}", "-lother", "-ldl"]
    cc(
        _PROGRAM,
        prefix / "program",
        *texts,
        *linking,
        f"-Wl,-z,lazy,--disable-new-dtags,-rpath,{search_path}",
    )
    (prefix / "bin").mkdir()
    for name in fake_llama.FLAGS:
        shutil.copy(prefix / "program", prefix / "bin" / name)


def write_wrappers(folder, real, names=fake_llama.FLAGS, first=""):
    folder.mkdir(parents=True, exist_ok=True)
    for name in names:
        (folder / name).write_text(f'#!/bin/sh\n{first}\nexec {real / name} "$@"\n')
        (folder / name).chmod(0o755)


def one_test(prefix, model):
    return job_for("gdn", prefix / "bin", model, backend="vulkan", **ONE_TEST).replace(warm_up=False)


def control(job, folder, build=OLD):
    return measure(job.replace(kept=build, purpose=Purpose.CONTROL), folder)


def ran(result):
    assert result.status is Status.OK, result.detail
    return result.fingerprint.build, outcomes(result, "tokens_per_s")["pp8", 512]


def libraries(result):
    return result.fingerprint.extra["libraries"]


def assert_refused(result, words):
    assert (result.status, result.runs) == (Status.ENVIRONMENT_ERROR, ())
    assert words in result.detail
