# One row per planned point. A row that fails is reported as missing.
expectations:
  - type: expect_column_values_to_be_in_set
    description: planned, but no result arrived
    kwargs: {column: answered, value_set: [true]}
