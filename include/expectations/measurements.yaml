# What every measured value must meet. A row that fails is quarantined with the description as its reason.
# Nothing here may judge speed: that would hide a regression. docs/quality.md lists the columns.
expectations:
  - type: expect_column_values_to_not_be_null
    description: not a number
    kwargs: {column: value}
  - type: expect_column_values_to_be_between
    description: not finite
    kwargs: {column: value, min_value: -1.0e+300, max_value: 1.0e+300}
  - type: expect_column_values_to_be_between
    description: not a possible throughput
    kwargs: {column: tokens_per_s, min_value: 0, strict_min: true, max_value: 1.0e+8}
  - type: expect_column_values_to_be_between
    description: a time or a peak of memory must be above zero
    kwargs: {column: time_or_memory, min_value: 0, strict_min: true}
  - type: expect_column_values_to_be_between
    description: more memory than the GPU has
    kwargs: {column: share_of_gpu_memory, max_value: 1.01}
  - type: expect_column_pair_values_to_be_equal
    description: ran on another backend than the environment's
    kwargs: {column_A: backend_used, column_B: backend_expected}
  - type: expect_column_values_to_be_between
    description: was not alone on the GPU
    kwargs: {column: others_over_idle_mib, max_value: 0}
  - type: expect_column_values_to_be_between
    description: not a possible share
    kwargs: {column: share_pct, min_value: 0, max_value: 100}
  - type: expect_column_values_to_be_between
    description: a divergence cannot be negative
    kwargs: {column: kl_divergence, min_value: 0}
  - type: expect_column_values_to_be_between
    description: not a possible perplexity
    kwargs: {column: perplexity, min_value: 0.999}
  - type: expect_column_values_to_be_between
    description: not a possible energy use
    kwargs: {column: tokens_per_j, min_value: 0, strict_min: true}
