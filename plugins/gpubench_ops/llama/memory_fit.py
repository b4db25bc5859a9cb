"""The public import path of `will_it_fit`."""

from gpubench_ops.llama.memory.fit import Fit, will_it_fit

__all__ = ["Fit", "will_it_fit"]
