import numpy as np
import pytest
from scipy.stats import mannwhitneyu
from sklearn.metrics import roc_auc_score

from glaucofed_client.labels.entries import Entry
from glaucofed_client.labels.layout import Layout
from glaucofed_client.labels.subgroups import SampleMetadata
from glaucofed_common.core.enums import Label
from glaucofed_common.statistics.evaluation import Predictions, evaluate_predictions
from support.scores import sample_binormal_scores

THRESHOLD = 0.75


def evaluate_scores(scores, min_group_size, **columns):
    columns = {"categorical_columns": {}, "numeric_columns": {}, "reader_grades": []} | columns
    predictions = {"local": Predictions(scores, scores.logits > THRESHOLD)}
    return evaluate_predictions(predictions, min_group_size=min_group_size, **columns)


def create_metadata(scores, **columns):
    entries = [
        Entry(
            f"{row}.jpg",
            Label.from_bool(is_positive),
            details={name: str(values[row]) for name, values in columns.items()},
        )
        for row, is_positive in enumerate(scores.is_positive)
    ]
    return SampleMetadata.from_entries(entries, Layout(subgroups=tuple(columns)))


def test_numeric_column_is_binned_on_all_patients():
    scores = sample_binormal_scores(np.random.default_rng(0), 20, 20)
    metadata = create_metadata(scores, age=[*range(41, 81, 2), *range(40, 80, 2)])
    column = metadata.select_rows([0, 19, 20]).categories["age"]
    assert {value: mask.tolist() for value, mask in column.masks.items()} == {
        "under 60": [True, False, True],
        "60 or more": [False, True, False],
    }
    assert not column.is_positive_only


def test_stage_subgroup_includes_all_negatives():
    scores = sample_binormal_scores(np.random.default_rng(5), 40, 30)
    stages = np.array(["early"] * 15 + ["advanced"] * 25 + [""] * 30)
    results = evaluate_scores(scores, 10, categorical_columns=create_metadata(scores, stage=stages).categories)
    subgroups = {subgroup.value: subgroup for subgroup in results.subgroups}
    subset = scores.select_rows(stages != "advanced")
    assert set(subgroups) == {"early", "advanced"}
    assert subgroups["early"].performance["local"].auc.value == pytest.approx(
        roc_auc_score(subset.is_positive, subset.logits)
    )


def test_withheld_subgroup_is_not_recoverable_by_subtraction():
    scores = sample_binormal_scores(np.random.default_rng(6), 47, 47)
    cameras = (["a"] * 30 + ["b"] * 14 + ["rare"] * 3) * 2
    metadata = create_metadata(scores, camera=cameras, name=[f"name {index}" for index in range(94)])
    results = evaluate_scores(scores, 10, categorical_columns=metadata.categories)
    assert [subgroup.value for subgroup in results.subgroups] == ["a"]
    assert results.withheld

    results = evaluate_scores(scores, 1, categorical_columns=create_metadata(scores, camera=cameras).categories)
    assert [subgroup.value for subgroup in results.subgroups] == ["a", "b", "rare"]


@pytest.mark.parametrize("negative_count", [4, 40])
def test_small_class_withholds_all_results(negative_count):
    scores = sample_binormal_scores(np.random.default_rng(7), 5, negative_count, images_per_patient=3)
    results = evaluate_scores(scores, 10, reader_grades=[np.ones(len(scores))])
    assert set(results.performance["local"].get_metrics().values()) == {None}
    assert (results.readers, results.withheld) == ((), True)


def test_error_analysis_matches_scipy_mann_whitney():
    rng = np.random.default_rng(8)
    scores = sample_binormal_scores(rng, 60, 60)
    is_correct = (scores.logits > THRESHOLD) == scores.is_positive
    quality = rng.normal(size=120) + is_correct
    quality[:5] = np.nan
    (analysis,) = evaluate_scores(scores, 10, numeric_columns={"quality": quality}).right_and_wrong
    expected = mannwhitneyu(quality[is_correct], quality[~is_correct], nan_policy="omit")
    assert analysis.p == pytest.approx(expected.pvalue)
    assert not evaluate_scores(scores, 50, numeric_columns={"quality": quality}).right_and_wrong
