"""Run directories with chosen test scores, and independent estimates to check their reports against."""

import numpy as np
from scipy.stats import rankdata

from glaucofed_common.core.storage import write_csv
from glaucofed_common.statistics.calibration import OperatingPoint
from glaucofed_common.statistics.evaluation import Predictions, evaluate_predictions


def evaluate_scores(scores_by_arm, min_group_size=1):
    predictions = {arm: Predictions.from_scores(OperatingPoint(), scores) for arm, scores in scores_by_arm.items()}
    return evaluate_predictions(
        predictions, categorical_columns={}, numeric_columns={}, reader_grades=[], min_group_size=min_group_size
    )


def update_study(summary, **settings):
    context = summary.context.model_copy(update={"study": summary.context.study.model_copy(update=settings)})
    return summary.model_copy(update={"context": context})


def update_descriptions(summary, **fields_by_site):
    (record,) = summary.records
    descriptions = {
        name: description.model_copy(update=fields_by_site.get(name, {}))
        for name, description in record.hospitals.items()
    }
    return summary.model_copy(update={"records": (record.model_copy(update={"hospitals": descriptions}),)})


def write_run(directory, template, scores_by_site, *, file_prefix="", digest_prefix="", min_group_size=1, **settings):
    """Write a federated-only run. A patient's index determines the file names and digests of that patient's images."""
    findings = {site: evaluate_scores({"federated": scores}, min_group_size) for site, scores in scores_by_site.items()}
    summary = update_study(template, arms=tuple(findings["north"].performance), **settings)
    update = {"findings": findings, "matrix": (), "remote_differences": ()}
    records = tuple(record.select_sites(findings) for record in summary.records)
    summary.model_copy(update=update | {"records": records}).save_json(directory / "summary.json")
    for site, scores in scores_by_site.items():
        rows = []
        for row, patient in enumerate(scores.patient_indices):
            image = f"{patient}-{np.sum(scores.patient_indices[:row] == patient)}"
            label = "glaucoma" if scores.is_positive[row] else "normal"
            rows.append((file_prefix + image, label, "federated", scores.logits[row], patient, digest_prefix + image))
        columns = ("file", "label", "arm", "logit", "group", "digest")
        write_csv(directory / "sites" / site / "predictions.csv", columns, rows)
    return directory


def compute_rank_auc(logits, is_positive):
    """The Mann-Whitney statistic."""
    positive_count = is_positive.sum()
    rank_sum = rankdata(logits)[is_positive].sum() - positive_count * (positive_count + 1) / 2
    return rank_sum / (positive_count * (~is_positive).sum())


def resample_patients(rng, patient_indices):
    """Return the rows of a bootstrap sample of the patients."""
    patients, inverse = np.unique(patient_indices, return_inverse=True)
    counts = np.bincount(rng.integers(len(patients), size=len(patients)), minlength=len(patients))
    return np.repeat(np.arange(len(patient_indices)), counts[inverse])
