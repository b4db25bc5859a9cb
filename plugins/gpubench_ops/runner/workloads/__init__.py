"""What the suites' workloads share. It runs in the measured environment's Python, which need not have gpubench."""
