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


def install_packages():
    for name, package in PACKAGES.items():
        if not (FOLDER / name / "bin").exists():
            if not shutil.which("micromamba"):
                sys.exit("micromamba is needed, to install programs from conda-forge")
            print(f"Installing {package}", flush=True)
            options = ["--quiet", "--yes", "--channel", "conda-forge", "--prefix", FOLDER / name]
            subprocess.run(["micromamba", "create", *options, package], check=True)


def build_current():
    """With our own builder. Tests need its flags and output, not its speed, so it is barely optimised."""
    if (FOLDER / "current/bin").exists():
        return
    print("Building current llama.cpp", flush=True)
    os.environ["GPUBENCH_HOME"] = str(FOLDER / "home")
    source = Source(archive=str(fetch_archive()))
    recipe = Recipe(source=source, cmake={"CMAKE_CXX_FLAGS_RELEASE": "-Og -DNDEBUG"})
    build = Builder(Environment(name="tests", recipe=recipe), resolve(source), FOLDER / "home").ensure(
        retry=True
    )
    shutil.copytree(build.bin_dir, FOLDER / "current/bin", symlinks=True)


if __name__ == "__main__":
    install_packages()
    build_current()
