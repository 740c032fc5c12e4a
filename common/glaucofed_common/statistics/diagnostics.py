"""Signs that a test result reflects a defect in the labels or the threshold, not the quality of the model."""

from collections.abc import Mapping

from glaucofed_common.statistics.auc import compute_auc_interval
from glaucofed_common.statistics.estimates import Estimate
from glaucofed_common.statistics.selection import MIN_VALIDATION_PATIENTS, ValidationResult

REVERSED_LABELS_HINT = "Check that 1 means glaucoma and 0 means normal, and that the class directories are not swapped."


def is_below_chance(auc: Estimate | None) -> bool:
    """Return whether the whole 95% interval of `auc` is below 0.5.

    Args:
        auc: The estimate, or None if there is none.
    """
    return auc is not None and auc.high < 0.5


def is_validation_below_chance(validation: ValidationResult) -> bool:
    """Apply `is_below_chance` to a validation AUC, with the interval of the smallest trusted validation set.

    Args:
        validation: One site's validation result.
    """
    if not validation.trusted or validation.auc is None:
        return False
    patient_counts = MIN_VALIDATION_PATIENTS, MIN_VALIDATION_PATIENTS
    return is_below_chance(compute_auc_interval(validation.auc, 0, patient_counts, sum(patient_counts)))


def describe_reversed_labels(auc: Estimate | None) -> str | None:
    """Return a warning if a model's AUC on a site's labels is below chance.

    Args:
        auc: The estimate, or None if there is none.
    """
    if not (auc and is_below_chance(auc)):
        return None
    return (
        f"The model ranks these photographs below chance (AUC {auc.value:.3f}, {auc.low:.2f}-{auc.high:.2f}), so "
        f"their labels, or those that it was trained on, may be reversed. {REVERSED_LABELS_HINT}"
    )


def describe_constant_decision(confusion: Mapping[str, int]) -> str | None:
    """Return a predicate phrase if the model gives every image the same decision and some of them are wrong.

    Args:
        confusion: The counts of `Performance.get_confusion_counts`.
    """
    if confusion["false_positives"] and not confusion["true_negatives"] + confusion["false_negatives"]:
        return "classifies every test photograph as glaucoma, so its specificity is 0"
    if confusion["false_negatives"] and not confusion["true_positives"] + confusion["false_positives"]:
        return "classifies every test photograph as normal, so its sensitivity is 0"
    return None


def get_evaluation_warnings(auc: Estimate | None, confusion: Mapping[str, int]) -> list[str]:
    """Return the warnings about one model's test result at one site. Reversed labels explain any threshold.

    Args:
        auc: The test AUC, or None if it is undefined.
        confusion: The counts of `Performance.get_confusion_counts`.
    """
    if message := describe_reversed_labels(auc):
        return [message]
    if description := describe_constant_decision(confusion):
        hint = "use `glaucofed calibrate` or `glaucofed finetune`"
        return [f"The model {description}. Its threshold does not suit this hospital: {hint}."]
    return []
