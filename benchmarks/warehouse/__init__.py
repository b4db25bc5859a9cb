"""The warehouse at scale, and under faults."""
