"""Nightly GPU benchmarking. Imports nothing, since Airflow loads it before it is configured."""
