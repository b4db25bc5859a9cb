"""The GPU machine: environments, process supervision, locks and telemetry."""
