import math

import pytest

from gpubench_ops.analysis.scale import normal_score, t_quantile


@pytest.mark.parametrize(("degrees_of_freedom", "tabled"), [(1, 12.706), (2, 4.303), (10, 2.228)])
def test_students_t_agrees_with_the_printed_tables(degrees_of_freedom, tabled):
    assert t_quantile(0.975, degrees_of_freedom) == pytest.approx(tabled, abs=5e-4)
    assert normal_score(tabled, degrees_of_freedom) == pytest.approx(1.96, abs=5e-4)
    assert normal_score(-tabled, degrees_of_freedom) == pytest.approx(1.96, abs=5e-4)


def test_a_step_in_exact_repeats_passes_any_threshold():
    assert normal_score(1e9, 100) == math.inf
