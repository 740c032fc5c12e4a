from itertools import permutations

import numpy as np
import pytest
from scipy.stats import trim_mean

from glaucofed import Study
from glaucofed_common.core.state import TrainState
from glaucofed_common.statistics.disclosure import DisclosureControl
from glaucofed_common.statistics.scores import Scores
from glaucofed_common.statistics.selection import ValidationResult
from glaucofed_common.strategies import FedAdam, FedAvg
from glaucofed_common.wire.bounds import UpdateBound
from glaucofed_common.wire.replies import Update, Validated
from glaucofed_server.federation.aggregation import create_update_sum, normalize_weights, update_global_state
from glaucofed_server.federation.rounds import fit_core_operating_point
from support.updates import create_array, create_codec, sum_updates


def test_weighted_mean_covers_only_contributors():
    updates = {"a": create_array(1, 0, -8), "b": create_array(5, 2, 8)}
    assert sum_updates(updates, {"a": 30, "b": 10}).compute_mean().tolist() == [2, 0.5, -4]
    assert sum_updates(updates, {"a": 30, "b": 10, "absent": 25}).compute_mean().tolist() == [2, 0.5, -4]


def test_mean_is_independent_of_arrival_order():
    rng = np.random.default_rng(0)
    updates = {name: (rng.normal(size=5000) * 10.0 ** rng.integers(-6, 5, 5000)).astype(np.float32) for name in "abcd"}
    site_weights = dict(zip("abcd", (3.3, 101, 7, 0.9), strict=True))
    means = {sum_updates(dict(order), site_weights).compute_mean().tobytes() for order in permutations(updates.items())}
    assert len(means) == 1
    expected = np.average(np.array(list(updates.values()), dtype=float), axis=0, weights=list(site_weights.values()))
    assert np.frombuffer(means.pop(), np.float32) == pytest.approx(expected, rel=1e-6, abs=1e-10)


@pytest.mark.parametrize(
    ("values", "reason"), [((1, np.nan), "NaN"), ((1, -np.inf), "NaN"), ((1,), "shape"), ((1, 1e30), "large")]
)
def test_invalid_update_is_excluded(values, reason):
    updates = {"valid": create_array(1, 2), "invalid": create_array(*values)}
    update_sum = sum_updates(updates, {"valid": 1, "invalid": 1})
    assert reason in update_sum.rejections["invalid"].reason
    assert update_sum.compute_mean().tolist() == [1, 2]


def test_quantization_uses_single_bytes_without_clipping():
    rng, step_size = np.random.default_rng(0), 2.0**-14
    codec, site_weights = create_codec(10_000, step_size, statistic_count=10), {"a": 30, "b": 100_000}
    updates = {name: rng.normal(0, 20 * step_size, 10_000).astype(np.float32) for name in site_weights}
    updates["b"][[0, 1, 2, -1]] = 3.0, -128 * step_size, 128 * step_size, 2306.5
    expected = np.average(list(updates.values()), axis=0, weights=list(site_weights.values()))
    mean = sum_updates(updates, site_weights, codec).compute_mean()
    assert np.abs(mean - expected)[:-1].max() < 0.51 * step_size
    assert mean[-10:] == pytest.approx(expected[-10:], rel=1e-6, abs=1e-7)
    assert codec.to_bytes(codec.quantize_update(updates["b"])).nbytes == 10_000 + 4 * 13


@pytest.mark.parametrize(("sizes", "scale"), [([5], 1), ([1, 1], 2**0.5), ([3, 1], 1.6**0.5), ([1] * 9, 2)])
def test_server_step_scales_parameters_but_not_statistics(sizes, scale):
    site_weights = {f"site{index}": size for index, size in enumerate(sizes)}
    updates = dict.fromkeys(site_weights, create_array(1, 1))
    update_sum = sum_updates(updates, site_weights, create_codec(2, statistic_count=1))
    state = update_global_state(FedAvg(server_step=2), TrainState(create_array(0, 0)), update_sum, 1)
    assert state.weights == pytest.approx([scale, 1])


def test_strategy_cannot_make_variance_negative():
    update_sum = sum_updates({"a": create_array(-0.05, -0.05)}, {"a": 1}, create_codec(2, statistic_count=1))
    state = update_global_state(FedAdam(server_learning_rate=1), TrainState(create_array(0.1, 0.1)), update_sum, 1)
    assert state.weights[0] < 0
    assert state.weights[1] == pytest.approx(0.05)


@pytest.mark.parametrize(
    ("site_count", "federation", "compute_expected"),
    [
        *((count, {"aggregator": "median"}, lambda values: np.median(values, axis=0)) for count in (1, 2, 5, 6)),
        (3, {"aggregator": "trimmed_mean"}, lambda values: np.median(values, axis=0)),
        (6, {"aggregator": "trimmed_mean"}, lambda values: trim_mean(values, 0.2)),
        (10, {"aggregator": "trimmed_mean", "trim_fraction": 0.3}, lambda values: trim_mean(values, 0.3)),
    ],
)
def test_robust_aggregate_matches_reference_in_any_order(site_count, federation, compute_expected):
    step_size, image_counts = 2.0**-15, {f"site{index}": 100 * (index + 1) for index in range(site_count)}
    codec, rng = create_codec(500, step_size, statistic_count=10), np.random.default_rng(0)
    updates = np.float32(rng.integers(-30, 30, (site_count, 500)) * step_size)
    bound = UpdateBound(Study(federation=federation), codec, np.zeros(500, np.float32), 5, range(2, 3), image_counts)
    means = []
    for order in (1, -1):
        update_sum = create_update_sum(bound, normalize_weights(image_counts))
        for name, update in list(zip(image_counts, updates, strict=True))[::order]:
            update_sum.add_reply(name, Update(array=codec.to_bytes(codec.quantize_update(update))))
        means.append(update_sum.compute_mean())
    assert np.array_equal(*means)
    assert means[0] == pytest.approx(compute_expected(updates), abs=step_size / 256)
    assert update_sum.effective_site_count == site_count


def test_reversed_site_does_not_change_operating_point():
    is_positive, rng = np.arange(200) < 100, np.random.default_rng(0)

    def create_reply(separation):
        scores = Scores(rng.normal(size=200) + separation * is_positive, is_positive, np.arange(200))
        histogram = DisclosureControl(1).create_histogram(scores)
        return Validated(validation=ValidationResult.from_scores(scores), histogram=histogram)

    sound_replies = [create_reply(2), create_reply(1)]
    expected = fit_core_operating_point(sound_replies)
    assert fit_core_operating_point([*sound_replies, create_reply(-2)]) == expected
    assert fit_core_operating_point([*sound_replies, create_reply(0)]) != expected


def test_fixed_point_sum_spans_blocks():
    codec, values = create_codec(50_001, 1.0, statistic_count=20_000), np.arange(50_001, dtype=np.float32) - 99
    scales = np.where(codec.masks.statistics, 2**24, 2**8)
    assert np.array_equal(codec.to_fixed_point(values, 0.3), np.rint(values * (0.3 * scales)))
