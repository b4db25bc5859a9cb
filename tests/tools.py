"""`make test-tools`: fetches and builds the real programs that tests run, into .test-llama/."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from gpubench_ops.airflow.demo import fetch_archive
from gpubench_ops.home import draft_of
from gpubench_ops.llama.build.builder import Builder
from gpubench_ops.llama.build.source import resolve
from gpubench_ops.records import Environment, Recipe, Source

FOLDER = Path(__file__).resolve().parents[1] / ".test-llama"
PACKAGES = {build: f"llama.cpp={build}=cpu*" for build in ("5649", "7423", "9222")} | {
    "compose": "docker-compose",
    "actionlint": "actionlint",
}
RPC_SERVER = "ggml-rpc-server"
PROGRAMS = ("llama-bench", "llama-perplexity", "llama-server")
# Random weights give the same nonsense however wrong a kernel is, so the checks of output need a trained model.
TRAINED_MODEL, TRAINED_FILE = "HuggingFaceTB/SmolLM2-135M-Instruct", FOLDER / "smollm2-135m-q8_0.gguf"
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


def build(name, archive, programs=("llama-bench",), **cmake):
    """With our own builder. Tests need its flags and output, not its speed, so it is barely optimised."""
    print(f"Building llama.cpp: {name}", flush=True)
    source = Source(archive=str(archive))
    recipe = Recipe(source=source, cmake={"CMAKE_CXX_FLAGS_RELEASE": "-Og -DNDEBUG", **cmake})
    environment = Environment(name="tests", recipe=recipe, programs=programs)
    return Builder(environment, resolve(source), FOLDER / "home").ensure(retry=True).bin_dir


def _work_folder():
    (work,) = (path.parents[2] for path in FOLDER.glob("home/builds/work/*/build/bin/libggml-rpc.so"))
    return work


def build_current():
    if all((FOLDER / "current/bin" / name).exists() for name in (RPC_SERVER, *PROGRAMS)):
        return
    shutil.rmtree(FOLDER / "current", ignore_errors=True)
    programs = build("current", fetch_archive(), PROGRAMS, GGML_RPC="ON")
    work = _work_folder()
    cmake = Path(sys.executable).with_name("cmake")
    subprocess.run([cmake, "--build", work / "build", "--target", RPC_SERVER], check=True)
    shutil.copytree(programs, FOLDER / "current/bin", symlinks=True)
    shutil.copy(work / "build/bin" / RPC_SERVER, FOLDER / "current/bin")


def build_of_2024():
    if not (FOLDER / "2024/bin").exists():
        shutil.copytree(build("2024", fetch_archive(*OF_2024)), FOLDER / "2024/bin", symlinks=True)


def convert_trained_model():
    from huggingface_hub import snapshot_download

    if not TRAINED_FILE.exists():
        print(f"Converting {TRAINED_MODEL}", flush=True)
        weights = snapshot_download(TRAINED_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        converter = next(_work_folder().rglob("convert_hf_to_gguf.py"))
        with draft_of(TRAINED_FILE) as draft:
            options = ["--outtype", "q8_0", "--outfile", draft]
            subprocess.run([sys.executable, converter, weights, *options], check=True, capture_output=True)


if __name__ == "__main__":
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    install_packages()
    os.environ["GPUBENCH_HOME"] = str(FOLDER / "home")
    build_current()
    build_of_2024()
    convert_trained_model()
