"""gpubench.yaml, validated."""

from gpubench_ops.config.loading import find_config, load_config, local_host
from gpubench_ops.config.schema import Config, HostConfig

__all__ = ["Config", "HostConfig", "find_config", "load_config", "local_host"]
