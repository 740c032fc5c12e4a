import numpy as np
import pytest
from scipy.stats import binomtest

from glaucofed_common.statistics.estimates import compute_proportion


@pytest.mark.parametrize(("success_count", "image_count"), [(0, 7), (7, 7), (41, 50)])
def test_independent_proportion_has_wilson_interval(success_count, image_count):
    estimate = compute_proportion(np.arange(image_count) < success_count, np.arange(image_count)).to_estimate()
    expected = binomtest(success_count, image_count).proportion_ci(method="wilson")
    assert (estimate.low, estimate.high) == pytest.approx(expected, abs=1e-9)


def test_repeated_images_do_not_narrow_interval():
    outcomes = np.arange(50) < 41
    original, repeated = (
        compute_proportion(outcomes.repeat(count), np.arange(50).repeat(count)).to_estimate() for count in (1, 3)
    )
    assert (repeated.low, repeated.high) == pytest.approx((original.low, original.high))
