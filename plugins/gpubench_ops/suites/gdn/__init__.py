"""llama-bench throughput."""
