# One row per dataset row. The columns are the 3D file's (a 2D row has depth 1), and the ones derived here.
# Any failure refuses the dataset, with the description as its reason.
expectations:
  - type: expect_column_pair_values_to_be_equal
    description: the output depth does not follow from the other sizes
    kwargs: {column_A: OutputD, column_B: ComputedOutputD}
  - type: expect_column_pair_values_to_be_equal
    description: the output height does not follow from the other sizes
    kwargs: {column_A: OutputH, column_B: ComputedOutputH}
  - type: expect_column_pair_values_to_be_equal
    description: the output width does not follow from the other sizes
    kwargs: {column_A: OutputW, column_B: ComputedOutputW}
  - type: expect_column_pair_values_to_be_equal
    description: the groups do not divide the input channels
    kwargs: {column_A: InChannelsTimesGroups, column_B: TotalInChannels}
  - type: expect_column_pair_values_to_be_equal
    description: the groups do not divide the output channels
    kwargs: {column_A: OutChannelsTimesGroups, column_B: TotalOutChannels}
  - type: expect_column_values_to_be_between
    description: a size is below 1
    kwargs: {column: SmallestSize, min_value: 1}
  - type: expect_column_values_to_be_between
    description: a padding is negative
    kwargs: {column: SmallestPad, min_value: 0}
  - type: expect_column_values_to_be_between
    description: a value is beyond int32
    kwargs: {column: LargestValue, max_value: 2147483647}
  - type: expect_column_values_to_be_unique
    description: the same problem appears twice
    kwargs: {column: Problem}
