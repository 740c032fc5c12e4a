from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from glaucofed_client.data.assignment import PatientGroup, assign_groups

RATIO = (4, 1, 1)


def create_groups(labels):
    return [PatientGroup(frozenset({f"p{index}"}), label) for index, label in enumerate(labels)]


@given(st.lists(st.booleans(), max_size=120), st.integers(0, 99))
def test_assignment_is_stratified(labels, seed):
    counts = Counter(zip(labels, assign_groups(create_groups(labels), RATIO, seed, {}), strict=True))
    for label in (False, True):
        for split_index, weight in enumerate(RATIO):
            assert abs(counts[label, split_index] - labels.count(label) * weight / sum(RATIO)) < 1


def test_assignment_depends_on_seed_not_order():
    groups = create_groups([False, True] * 30)
    expected = assign_groups(groups, RATIO, 0, {})
    assert assign_groups(groups[::-1], RATIO, 0, {})[::-1] == expected
    assert assign_groups(groups, RATIO, 1, {}) != expected
