"""Convolution shapes of real models, as test datasets for Composable Kernel."""

from gpubench_ops.suites.conv.suite import Conv

SUITE = Conv()
