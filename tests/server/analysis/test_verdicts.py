import pytest

from glaucofed_common.statistics.comparisons import AucDifference
from glaucofed_server.analysis.contrasts import Contrast


@pytest.mark.parametrize(
    ("value", "standard_error", "q_value", "expected_verdict", "is_non_inferior"),
    [
        (0.05, 0.01, 0.001, "better", True),
        (-0.05, 0.01, 0.001, "worse", False),
        (0.05, 0.02, 0.2, "perhaps better", True),
        (0, 0.005, 1, "equal within the margin", True),
        (0, 0.011, 1, "too few data to say", False),
    ],
)
def test_contrast_verdict(value, standard_error, q_value, expected_verdict, is_non_inferior):
    difference = AucDifference(value=value, variance=standard_error**2, least_variance=1e-9, n=100)
    contrast = Contrast("federated", "centralized", "a", difference, q_value, margin=0.02)
    assert (contrast.verdict, contrast.is_non_inferior) == (expected_verdict, is_non_inferior)
