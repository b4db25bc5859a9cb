# One row per configuration or log, with the columns name, shapes and left_out (both are counts).
expectations:
  - type: expect_table_row_count_to_be_between
    description: there is no configuration or log
    kwargs: {min_value: 1}
  - type: expect_column_values_to_be_between
    description: no shape came from a configuration or log
    kwargs: {column: shapes, min_value: 1}
