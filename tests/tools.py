"""`make test-tools`: fetches and builds the real programs that tests run, into .test-llama/."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from gpubench_ops.airflow.demo import fetch_archive
from gpubench_ops.llama.build.builder import Builder
from gpubench_ops.llama.build.source import resolve
from gpubench_ops.records import Environment, Recipe, Source

FOLDER = Path(__file__).resolve().parents[1] / ".test-llama"
PACKAGES = {build: f"llama.cpp={build}=cpu*" for build in ("5649", "7423", "9222")} | {
    "compose": "docker-compose"
}
RPC_SERVER = "ggml-rpc-server"
# llama-cpp-python's source release of September 2024.
OF_2024 = "0.3.1", "75ec8374960b6353c254e55a48e7c7783abf6bcb9178ba0f655490738e5a9004"


def install_packages():
    for name, package in PACKAGES.items():
        if not (FOLDER / name / "bin").exists():
            if not shutil.which("micromamba"):
                sys.exit("micromamba is needed, to install programs from conda-forge")
            print(f"Installing {package}", flush=True)
            options = ["--quiet", "--yes", "--channel", "conda-forge", "--prefix", FOLDER / name]
            subprocess.run(["micromamba", "create", *options, package], check=True)


def build(name, archive, **cmake):
    """With our own builder. Tests need its flags and output, not its speed, so it is barely optimised."""
    print(f"Building llama.cpp: {name}", flush=True)
    source = Source(archive=str(archive))
    recipe = Recipe(source=source, cmake={"CMAKE_CXX_FLAGS_RELEASE": "-Og -DNDEBUG", **cmake})
    builder = Builder(Environment(name="tests", recipe=recipe), resolve(source), FOLDER / "home")
    return builder.ensure(retry=True).bin_dir


def build_current():
    if (FOLDER / "current/bin" / RPC_SERVER).exists():
        return
    shutil.rmtree(FOLDER / "current", ignore_errors=True)
    programs = build("current", fetch_archive(), GGML_RPC="ON")
    (work,) = (path.parents[2] for path in FOLDER.glob("home/builds/work/*/build/bin/libggml-rpc.so"))
    cmake = Path(sys.executable).with_name("cmake")
    subprocess.run([cmake, "--build", work / "build", "--target", RPC_SERVER], check=True)
    shutil.copytree(programs, FOLDER / "current/bin", symlinks=True)
    shutil.copy(work / "build/bin" / RPC_SERVER, FOLDER / "current/bin")


def build_of_2024():
    if not (FOLDER / "2024/bin").exists():
        shutil.copytree(build("2024", fetch_archive(*OF_2024)), FOLDER / "2024/bin", symlinks=True)


if __name__ == "__main__":
    install_packages()
    os.environ["GPUBENCH_HOME"] = str(FOLDER / "home")
    build_current()
    build_of_2024()
