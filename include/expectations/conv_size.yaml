# One row per file, with the columns file, rows, rows_before and shrink_pct. `allow_shrink` skips these.
expectations:
  - type: expect_column_values_to_be_between
    description: the dataset would shrink unexpectedly
    kwargs: {column: shrink_pct, max_value: 2}
