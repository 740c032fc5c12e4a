import pytest

from glaucofed_common.statistics.selection import RoundMetrics, ValidationResult, select_best_round


@pytest.mark.parametrize(
    ("auc_by_round", "is_trusted", "expected_round"),
    [
        ({1: 0.8, 2: 0.9, 3: 0.85}, True, 2),
        ({1: 0.9, 2: 0.9}, True, 2),
        ({0: 0.9, 1: 0.9}, True, 0),
        ({0: 0.9, 1: 0.91}, True, 1),
        ({0: 1.0, 1: 0.9, 2: 0.5}, False, 2),
    ],
)
def test_select_best_round(auc_by_round, is_trusted, expected_round):
    rounds = [
        RoundMetrics(number=number, steps=number, validation={"a": ValidationResult(auc=auc, trusted=is_trusted)})
        for number, auc in auc_by_round.items()
    ]
    assert select_best_round(rounds).number == expected_round
