"""The names that DAGs, pools and the launcher agree on."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from gpubench_ops.config import Config
from gpubench_ops.records import NO_GPU
from gpubench_ops.records.job import GROUP_MARK

T = TypeVar("T")

NIGHTLY_DAG = "gpubench_nightly"
ANALYSIS_DAG = "gpubench_analysis"
COMPARE_DAG = "gpubench_compare"
RESULTS_ASSET = "gpubench_results"
BUILD_STAGE = "build"
# What a task tells its link, through XCom.
VERDICT_KEY = "verdict_id"
JOB_KEY = "job_id"
RESULT_KEY = "result_id"
IDLE_KEY = "why_nothing_runs"


def gpu_names(config: Config, host: str) -> list[str]:
    """Work that needs no GPU queues under `cpu`, and work on several under their group's name."""
    settings = config.hosts[host]
    return list(
        dict.fromkeys([*settings.gpus, NO_GPU, *(settings.gpu_of(e).name for e in settings.environments)])
    )


def in_turns(tasks: Sequence[tuple[str, T]]) -> list[list[T]]:
    """Orders tasks, each given with its GPU, into turns: first all on single GPUs, then each group's.

    A task can hold only one pool, so it is their order that keeps a group's tasks and its members' apart.
    """
    turns: dict[str, list[T]] = defaultdict(list)
    for gpu, task in tasks:
        turns[gpu if GROUP_MARK in gpu else ""].append(task)
    return [turns[name] for name in sorted(turns)]


def task_name(gpu: str) -> str:
    """Returns a GPU's name as a task id can hold it."""
    return gpu.replace(GROUP_MARK, "_and_")


def pool_name(host: str, gpu: str) -> str:
    return f"gpubench.{host}.{gpu}"


def pools(config: Config) -> dict[str, str]:
    """Each pool's description, by name. All have one slot."""
    return {
        pool_name(host, gpu): f"One gpubench job at a time on {gpu} of {host}"
        for host in config.hosts
        for gpu in gpu_names(config, host)
    }


def suite_stage(gpu: str, suite: str, *, pinned: bool) -> str:
    """A stage is one of a host's mapped tasks."""
    return f"{task_name(gpu)}.{suite}{'_pinned' if pinned else ''}"


def backfill_stage(gpu: str) -> str:
    return f"{task_name(gpu)}.backfill"
