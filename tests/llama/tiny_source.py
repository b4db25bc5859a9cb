"""A CMake project shaped like llama.cpp that builds in a second, and git history for it."""

import os
import subprocess

CMAKE_LISTS = """cmake_minimum_required(VERSION 3.14)
project(llama.cpp C)
option(GGML_FAST "an option whose default a commit may change" OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
find_program(CCACHE ccache)
if (GGML_CCACHE AND CCACHE)
  set_property(GLOBAL PROPERTY RULE_LAUNCH_COMPILE ccache)
endif()
message(STATUS "Looking for something optional - not found")
add_library(llama SHARED src/llama.c)
target_compile_definitions(llama PRIVATE FAST="${GGML_FAST}")
add_executable(llama-bench tools/main.c)
target_link_libraries(llama-bench llama)
if (EXISTS ${CMAKE_SOURCE_DIR}/tools/completion)
  add_executable(llama-completion tools/completion/error.c)
else()
  add_executable(llama-cli tools/main.c)
  target_link_libraries(llama-cli llama)
endif()
"""


def library(word):
    return f'const char *word(void) {{ return "{word} " FAST; }}\n'


FILES = {
    "CMakeLists.txt": CMAKE_LISTS,
    "include/llama.h": "",
    "src/llama.c": library("first"),
    "tools/main.c": "#include <stdio.h>\nconst char *word(void);\nint main(void) { puts(word()); return 0; }\n",
    "tools/completion/error.c": "int main(void) { return 0; }\n",
}


def write_tree(folder, files=FILES):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def read_tree(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def git(folder, *arguments, day=1):
    who = {"NAME": "test", "EMAIL": "test@example.invalid", "DATE": f"2026-03-{day:02}T12:00:00Z"}
    variables = {f"GIT_{role}_{key}": value for role in ("AUTHOR", "COMMITTER") for key, value in who.items()}
    variables |= {"GIT_CONFIG_GLOBAL": os.devnull}
    command = ["git", "-C", str(folder), *arguments]
    return subprocess.check_output(command, env={**os.environ, **variables}, text=True).strip()


def commit(folder, word, day):
    """Commits the project with a library that says `word`, on that day of March 2026."""
    write_tree(folder, {**FILES, "src/llama.c": library(word)})
    if not (folder / ".git").exists():
        git(folder, "init", "--quiet", "--initial-branch=master")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--message", word, day=day)
    return git(folder, "rev-parse", "HEAD")
