"""The GDN suite on this machine, for a folder of llama.cpp programs, and the same commands run bare."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from gpubench_ops.config import Config, HostConfig
from gpubench_ops.config.schema import EnvironmentConfig, GpuConfig
from gpubench_ops.host.gpus import find_gpus
from gpubench_ops.host.machine import cpu_name
from gpubench_ops.night.inventory import backend_of_programs
from gpubench_ops.records import Result, Status
from gpubench_ops.suites.gdn.suite import GdnSettings

HOST = "here"


def llama_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--bin-dir", type=Path, required=True, help="the folder that holds llama-bench")
    parser.add_argument("--model", type=Path, required=True, help="a GGUF file")
    parser.add_argument("--threads", type=int, help="llama-bench's CPU threads")
    return parser


@contextmanager
def scratch_home() -> Iterator[Path]:
    """Keeps a benchmark's results out of the real warehouse."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["GPUBENCH_HOME"] = folder
        os.environ.pop("GPUBENCH_WAREHOUSE", None)
        yield Path(folder)


def pp2048_config(arguments: argparse.Namespace, samples: int) -> Config:
    """One job: a warm-up process, then one process of pp2048."""
    folder, gpus = arguments.bin_dir.absolute(), find_gpus()
    backend = backend_of_programs(folder)
    if gpus and backend == "cpu":
        sys.exit(f"{folder}: this llama.cpp does not see the {gpus[0].identity.name}")
    host = HostConfig(
        gpus={"gpu0": GpuConfig(device=gpus[0].identity.address if gpus else None)},
        models=(arguments.model.absolute(),),
        environments={"local": EnvironmentConfig(bin_dir=str(folder), backend=backend)},
        idle_wait_minutes=0.25,
    )
    settings = GdnSettings(
        prompts=(2048,),
        other_prompts=(2048,),
        generations=(),
        sweep_ubatches=(),
        kernel_prompt=None,
        samples=samples,
        repeats=1,
        threads=arguments.threads,
    )
    return Config(hosts={HOST: host}, suites={"gdn": settings})


def only_result(results: Sequence[Result]) -> Result:
    if [result.status for result in results] != [Status.OK]:
        sys.exit(f"the job did not succeed: {[f'{result.status}: {result.detail}' for result in results]}")
    return results[0]


def hardware(result: Result) -> str:
    device = result.fingerprint.gpu_name or f"{cpu_name()}, no GPU"
    return f"{device}, {result.job.environment.backend}, build {result.fingerprint.build}, {result.job.model.name}"


def run_bare(command: Sequence[str]) -> tuple[float, str]:
    """The seconds that it took, and what it printed."""
    gpus = find_gpus()
    variables = {**os.environ, **(gpus[0].selecting_variables() if gpus else {})}
    started = time.perf_counter()
    finished = subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", env=variables
    )
    seconds = time.perf_counter() - started
    if finished.returncode:
        sys.exit(f"the bare command failed: {finished.stderr[-500:]}")
    return seconds, finished.stdout
