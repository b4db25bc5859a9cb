"""Is a new driver better or worse? Backfills, baselines, comparisons in pairs, and their verdicts."""
