"""The names that DAGs, pools and the launcher agree on."""

from gpubench_ops.config import Config
from gpubench_ops.records import NO_GPU

NIGHTLY_DAG = "gpubench_nightly"
ANALYSIS_DAG = "gpubench_analysis"
COMPARE_DAG = "gpubench_compare"
RESULTS_ASSET = "gpubench_results"
BUILD_STAGE = "build"


def gpu_names(config: Config, host: str) -> list[str]:
    """Work that needs no GPU queues under `cpu`."""
    return list(dict.fromkeys([*config.hosts[host].gpus, NO_GPU]))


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
    return f"{gpu}.{suite}{'_pinned' if pinned else ''}"


def backfill_stage(gpu: str) -> str:
    return f"{gpu}.backfill"
