"""Compiles a short history of real Vulkan builds for shader_drill.py, on any machine: it needs no GPU.

Give it a CMake folder that is configured for Vulkan, of a llama.cpp tree that may be edited. Each commit changes one
file of that tree, and is compiled with its own stamp. One commit slows the GATED_DELTA_NET shader. The others touch the
docs, another backend, or a shader that the model does not use.

OUT/history is a git repository of the changed files alone. Its CMake project "builds" a commit by copying the
programs from OUT/builds, so that the GPU machine compiles nothing.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

PROGRAMS = ("llama-bench", "llama-completion", "llama-perplexity", "llama-server")
SLOW_SUBJECT = "vulkan: broadcast the delta net's sums from the first lane"
_SHADERS = "ggml/src/ggml-vulkan/vulkan-shaders"
_CMAKE_LISTS = """cmake_minimum_required(VERSION 3.14)
project(llama.cpp NONE)
file(STRINGS ${CMAKE_SOURCE_DIR}/number NUMBER)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS number)
add_custom_target(llama-bench cp -a $ENV{DRILL_BUILDS}/${NUMBER}/. bin)
foreach(name llama-completion llama-perplexity llama-server)
  add_custom_target(${name} DEPENDS llama-bench)
endforeach()
"""
_SUM = re.compile(r"FLOAT_TYPE (\w+_col) = reduce_partial\(\w+\);")


def _noted(text: str) -> str:
    return f"{text}// note\n"


def _slowed(text: str) -> str:
    """The other lanes add zeros, so every result is as before."""
    return _SUM.sub(r"\g<0>\n        \1 = reduce_partial(lane == 0 ? \1 : FLOAT_TYPE(0));", text)


def _respelt(text: str) -> str:
    """Changes the compiled shader each time, and not its results."""
    return text.replace("if (i >= p.KX", f"if (i >= p.KX || i == p.KX + {len(text)}", 1)


_DOCS = ("docs: add a note", "docs/build.md", _noted)
_CUDA = ("cuda: add a note", "ggml/src/ggml-cuda/gated_delta_net.cu", _noted)
_UNUSED = ("vulkan: respell arange", f"{_SHADERS}/arange.comp", _respelt)
_SLOW = (SLOW_SUBJECT, f"{_SHADERS}/gated_delta_net.comp", _slowed)
QUIET_COMMITS = (_UNUSED, _DOCS, _CUDA, _DOCS)
COMMITS = (*QUIET_COMMITS, _DOCS, _UNUSED, _CUDA, _SLOW, _DOCS, _CUDA, _UNUSED, _DOCS)


def git(history: Path, *arguments: str) -> str:
    who = ["-c", "user.name=drill", "-c", "user.email=drill@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", *who, *arguments], cwd=history, text=True).strip()


def commit_and_compile(build: Path, out: Path, number: int, subject: str) -> None:
    history, programs = out / "history", out / "builds" / str(number)
    (history / "number").write_text(f"{number}\n")
    git(history, "add", "--all")
    git(history, "commit", "--quiet", "--message", subject)
    print(f"{number}: {git(history, 'rev-parse', '--short', 'HEAD')} {subject}", flush=True)
    stamped = {**os.environ, "GIT_DIR": str(history / ".git"), "GIT_WORK_TREE": str(history)}
    subprocess.run(["cmake", build], env=stamped, check=True, stdout=subprocess.DEVNULL)
    subprocess.run(
        ["cmake", "--build", build, "--parallel", "1", "--target", *PROGRAMS], env=stamped, check=True
    )
    programs.mkdir(parents=True)
    for path in (*(build / "bin" / name for name in PROGRAMS), *build.glob("bin/lib*")):
        shutil.copy(path, programs, follow_symlinks=False)
        if not path.is_symlink():
            subprocess.run(["strip", programs / path.name], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tree", type=Path, required=True, help="llama.cpp's source")
    parser.add_argument("--build", type=Path, required=True, help="its CMake folder")
    parser.add_argument("out", type=Path, metavar="OUT")
    arguments = parser.parse_args()
    build, out = arguments.build.resolve(), arguments.out.resolve()
    history = out / "history"
    (history / "tools/completion").mkdir(parents=True)
    (history / "tools/completion/main.cpp").touch()
    (history / "CMakeLists.txt").write_text(_CMAKE_LISTS)
    for name in {name for _, name, _ in COMMITS}:
        (history / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(arguments.tree / name, history / name)
    git(history, "init", "--quiet")
    commit_and_compile(build, out, 0, "Import llama.cpp")
    for number, (subject, name, edit) in enumerate(COMMITS, 1):
        before = (history / name).read_text()
        if (after := edit(before)) == before:
            sys.exit(f"{name} is not as this script knows it: use llama.cpp 0c1e57098")
        for top in (history, arguments.tree):
            (top / name).write_text(after)
        commit_and_compile(build, out, number, subject)


if __name__ == "__main__":
    main()
