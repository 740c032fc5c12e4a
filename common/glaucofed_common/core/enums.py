"""The enumerations and constant strings that files and messages store. Their values must not change."""

from enum import StrEnum

# Values of the site column for rows that combine several sites.
MEAN = "(mean)"
MEAN_OF_LARGE = "(mean of large)"
MEAN_OF_EXTERNAL = "(mean of external)"
POOLED = "(pooled)"

# Reasons for exclusion that replace the cause of an ungradable image under disclosure control.
UNGRADABLE = "ungradable"
UNGRADABLE_CLASS_WITHHELD = "ungradable, class withheld"

UNDEFINED = "undefined"
OK = "ok"


class Label(StrEnum):
    """The class of an image. Glaucoma is the positive class."""

    GLAUCOMA = "glaucoma"
    NORMAL = "normal"

    @classmethod
    def from_bool(cls, is_positive: bool) -> "Label":
        """Return `GLAUCOMA` if `is_positive`, and otherwise `NORMAL`.

        Args:
            is_positive: Whether the sample has glaucoma.
        """
        return cls.GLAUCOMA if is_positive else cls.NORMAL


class Arm(StrEnum):
    """A training procedure that a study compares with the others."""

    LOCAL = "local"
    CENTRALIZED = "centralized"
    FEDERATED = "federated"
    CORE = "core"
    FINETUNED = "finetuned"
    MERGED = "merged"
    SVM = "svm"
    FOREST = "forest"


class Protocol(StrEnum):
    """How a study divides sites and patients between training and testing."""

    HOLDOUT = "holdout"
    KFOLD = "kfold"
    LEAVE_ONE_OUT = "leave-one-out"
    TRANSFER = "transfer"


class Preset(StrEnum):
    """A named set of default settings."""

    STANDARD = "standard"
    FULL = "full"


class Engine(StrEnum):
    """The runtime that executes simulated sites."""

    IN_PROCESS = "in-process"
    RAY = "ray"


class LocalizerMethod(StrEnum):
    """An algorithm that locates the optic disc."""

    NETWORK = "network"
    HOUGH = "hough"
    SALIENCY = "saliency"
    SALIENCY_CNN = "saliency-cnn"


class SplitName(StrEnum):
    """A subset of a site's patients."""

    TRAIN = "train"
    VALIDATION = "validation"
    TEST = "test"
