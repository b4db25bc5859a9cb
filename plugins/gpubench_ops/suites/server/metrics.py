"""What the server suite measures."""

from gpubench_ops.records import Metric

# The scheduler of the server, and of the client, move a request's time by more than llama-bench's.
_MIN_CHANGE_PCT = 3.0

TTFT_MS = Metric(name="ttft_ms", unit="ms", better="lower", quantity="speed", min_change_pct=_MIN_CHANGE_PCT)
TPOT_MS = TTFT_MS.replace(name="tpot_ms")
# The tail of a few requests is too noisy to alert on.
TPOT_P99_MS = TPOT_MS.replace(name="tpot_p99_ms", watched=False)
ITL_MS = TPOT_MS.replace(name="itl_ms", watched=False)
ITL_P99_MS = TPOT_MS.replace(name="itl_p99_ms", watched=False)
TOKENS_PER_J = Metric(name="tokens_per_j", unit="tokens/J", better="higher", min_change_pct=10)
DRAFT_ACCEPTED_PCT = Metric(name="draft_accepted_pct", unit="%", better="higher", min_change_pct=10)
CACHE_REUSE_PCT = Metric(
    name="cache_reuse_pct", unit="%", better="higher", min_change_pct=5, repeats_exactly=True
)
# It may be zero or less, so it is the peak that is watched.
RAM_GROWTH_MIB = Metric(name="host_growth_mib", unit="MiB", better="lower", quantity="memory", watched=False)
PLAUSIBLE_PCT = Metric(name="plausible_pct", unit="%", better="higher", quantity="output", has_limit=True)
# 100 or 0. A model or build that never gave the form stays at 0, and so raises nothing.
WELL_FORMED_PCT = Metric(
    name="well_formed_pct",
    unit="%",
    better="higher",
    quantity="output",
    min_change_pct=5,
    repeats_exactly=True,
)
# Less is the allocator's doing, and is stored as this: a ratio of two such crumbs would say nothing.
LEAST_GROWTH_KIB = 32
GROWTH_KIB = Metric(name="growth_kib_per_request", unit="KiB", better="lower", min_change_pct=25)
