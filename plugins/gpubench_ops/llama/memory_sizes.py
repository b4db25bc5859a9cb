"""The public import path of `RunShape`."""

from gpubench_ops.llama.memory.sizes import RunShape

__all__ = ["RunShape"]
