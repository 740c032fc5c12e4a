"""Every reply that a site can send: the complete list of what leaves it."""

from collections.abc import Mapping
from enum import IntEnum

from glaucofed_common.core.enums import SplitName
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.settings.study import SiteName
from glaucofed_common.statistics.calibration import OperatingPoint
from glaucofed_common.statistics.estimates import Estimate
from glaucofed_common.statistics.evaluation import EvaluationResults
from glaucofed_common.statistics.histograms import Histogram
from glaucofed_common.statistics.selection import RoundMetrics, ValidationResult
from glaucofed_common.wire.bodies import ArrayBody, SecureAggregationBody

__all__ = [
    "Counts",
    "Description",
    "Done",
    "EvaluationResults",
    "Failure",
    "Keys",
    "MaskedUpdate",
    "RejectedError",
    "Trained",
    "Update",
    "Validated",
]


class Counts(ImmutableModel):
    """Numbers of images by label."""

    glaucoma: int = 0
    normal: int = 0
    unlabelled: int = 0

    @property
    def total(self) -> int:
        return self.glaucoma + self.normal + self.unlabelled

    def __str__(self) -> str:
        return ", ".join(f"{count} {label}" for label, count in self if count)


class Description(ImmutableModel):
    """The size and composition of a site's data in one trial."""

    name: SiteName
    credit: str
    """For a public dataset, its citation."""
    by_patient: bool
    """Whether every image has a patient id."""
    photographs: Mapping[SplitName, Counts]
    patients: Mapping[SplitName, int]
    excluded: Mapping[str, Counts]
    """The excluded images by reason. Reasons come from a fixed list."""
    padded: int
    """The number of training and validation crops that extend beyond their image."""
    padding_auc: Estimate | None
    """The AUC of the amount of padding as the only predictor of the label."""
    synthetic: bool = False
    smallest_group: int = 1
    """The minimum group size in effect: the larger of the study's and the site policy's."""
    test_only: bool = False
    """Whether the site is for external validation, so that it only tests the shared models."""
    can_report_auc: bool = True
    """Whether each class has `smallest_group` test patients or more, in all trials together."""

    @property
    def split_method(self) -> str:
        return "split by patient" if self.by_patient else "split by photograph"

    @property
    def included_counts(self) -> Counts:
        """The images of all splits together."""
        split_counts = self.photographs.values()
        return Counts(**{label: sum(getattr(counts, label) for counts in split_counts) for label, _ in Counts()})

    def format_summary(self, *, include_splits: bool) -> str:
        """Return a line with the image count, and a line for each reason for exclusion.

        Args:
            include_splits: Whether to add the image count of each split.
        """
        split_sizes = ", ".join(f"{split} {counts.total}" for split, counts in self.photographs.items())
        splits = f" ({split_sizes})" if include_splits else ""
        excluded = "".join(f"\n  excluded, {reason}: {counts}" for reason, counts in self.excluded.items())
        return f"{self.name}: {self.included_counts.total} photographs, {self.split_method}{splits}{excluded}"


class Update(ArrayBody):
    """The site's weights minus the weights that it received, encoded by the round's `UpdateCodec`."""


class Keys(SecureAggregationBody):
    """Public keys, encrypted secret shares, or the secret shares that unmask a sum."""


class MaskedUpdate(ArrayBody):
    """An update, multiplied by the site's weight, plus masks that cancel only in the sum."""


class Validated(ImmutableModel):
    """The validation result. Only that of the final core model can have a histogram."""

    validation: ValidationResult
    histogram: Histogram | None


class Trained(ImmutableModel):
    """The training history of one model."""

    rounds: tuple[RoundMetrics, ...]
    chosen: int
    """The number of the round whose weights the model has."""
    operating_point: OperatingPoint

    @property
    def has_failed(self) -> bool:
        """Whether validation AUC stayed near chance, or ended far below its best."""
        aucs = [auc for metrics in self.rounds if (auc := metrics.mean_validation_auc) is not None]
        return bool(aucs) and (max(aucs) < 0.6 or aucs[-1] < max(aucs) - 0.15)


class Done(ImmutableModel):
    """An acknowledgement without data."""


class Failure(IntEnum):
    """An error code, which is all that the server receives of an error. The details stay in the site's log."""

    UNEXPECTED = 100
    BAD_REQUEST = 101
    DIVERGED = 102
    OUT_OF_MEMORY = 103
    DISK = 104
    OTHER_VERSION = 105
    DATA = 106
    DATA_CHANGED = 107
    JOB_DECLINED = 108
    NEEDS_SECURE_AGGREGATION = 109
    WEAK_MASKING = 110
    MASKING_INTERRUPTED = 111
    NEEDS_PRIVACY = 112
    PRIVACY_SPENT = 113
    NO_PATIENT_IDS = 114
    MISSING_EXTRA = 115
    PARTICIPANTS_CHANGED = 116
    STATE_LOST = 120
    NO_TRAINING_RECORD = 121
    LEAVE_ONE_OUT_DECLINED = 122
    MISSING_PLUGIN = 123
    AWAITING_APPROVAL = 130
    STUDY_DECLINED = 131
    UPDATE_EXCEEDS_BOUND = 132
    # The server's Grid generates these codes; no site sends them.
    OFFLINE = 200
    LATE = 201

    @property
    def description(self) -> str:
        """The text for reports and messages. It completes the phrase "the site gave"."""
        return {
            Failure.UNEXPECTED: "an error, which is described in the hospital's log",
            Failure.BAD_REQUEST: "a rejection of a request that it did not understand",
            Failure.DIVERGED: "weights that are not finite, or too large: lower training.learning_rate",
            Failure.OUT_OF_MEMORY: "an out-of-memory error: lower training.batch_size or input_size",
            Failure.DISK: "a file error: check its disk for free space",
            Failure.OTHER_VERSION: "a rejection, since its glaucofed has another protocol version",
            Failure.DATA: "a problem with its data or its own files, which its log and `client check` name",
            Failure.DATA_CHANGED: "a rejection, since its photographs or labels changed during the study",
            Failure.JOB_DECLINED: "a rejection, since its policy does not accept one of the study's jobs",
            Failure.NEEDS_SECURE_AGGREGATION: "a rejection, since its policy requires secure aggregation, which "
            "takes three hospitals. Two must both set require_secure_aggregation = false",
            Failure.WEAK_MASKING: "a rejection, since its policy requires more participants in a secure sum",
            Failure.MASKING_INTERRUPTED: "a rejection of a secure sum that was interrupted",
            Failure.NEEDS_PRIVACY: "a rejection, since its policy requires differential privacy",
            Failure.PRIVACY_SPENT: "a rejection, since its privacy budget does not cover this study: lower "
            "privacy.epsilon",
            Failure.NO_PATIENT_IDS: "a rejection: differential privacy needs patient ids, or "
            "one_photograph_per_patient = true in its site.toml",
            Failure.MISSING_EXTRA: "a rejection: differential privacy needs `pip install '.[privacy]'` there",
            Failure.PARTICIPANTS_CHANGED: "a rejection, since an earlier study summed its update from the same "
            "starting weights with other hospitals, and the difference of the two sums would expose an update: connect "
            "the same hospitals, or ask it to set allow_participant_changes = true in its policy.toml",
            Failure.STATE_LOST: "a rejection, since its state directory has no record of this run and its test "
            "patients may differ: restore that directory from a backup, remove the hospital, or start a new study with "
            "another --out",
            Failure.NO_TRAINING_RECORD: "a rejection, since the model was trained at a hospital of its name, and its "
            "state directory has no record of which patients: restore the state directory that was used in training",
            Failure.LEAVE_ONE_OUT_DECLINED: "a rejection, since leave-one-out sums different sets of hospitals from "
            "the same weights, and the differences would expose their updates: choose kfold, or ask it to set "
            "allow_participant_changes = true in its policy.toml",
            Failure.MISSING_PLUGIN: "a rejection, since the study's strategy, loss or backbone is not installed there: "
            "install the plug-in at every hospital",
            Failure.AWAITING_APPROVAL: "no approval yet: its policy waits for `glaucofed client approve` there",
            Failure.STUDY_DECLINED: "a rejection, since it has declined this study: leave it out of `hospitals`",
            Failure.UPDATE_EXCEEDS_BOUND: "an update larger than the study's optimizer can produce: check that "
            "hospital's installation and hardware",
            Failure.OFFLINE: "no reply, and is not connected",
            Failure.LATE: "no reply before the deadline",
        }[self]

    @property
    def is_transient(self) -> bool:
        """Whether a later retry can succeed without a change to the study."""
        return self in (
            Failure.DISK,
            Failure.MASKING_INTERRUPTED,
            Failure.AWAITING_APPROVAL,
            Failure.OFFLINE,
            Failure.LATE,
        )


class RejectedError(GlaucofedError):
    """Ends a site's handler. The server receives only `failure`; `detail` goes to the site's log."""

    def __init__(self, failure: Failure, detail: str = "") -> None:
        super().__init__(f"The server is given {failure.description}. {detail}".strip())
        self.failure = failure
