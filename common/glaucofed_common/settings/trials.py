"""A protocol is a list of trials. In each, every arm is trained once and tested on held-out patients."""

from collections.abc import Iterable, Sequence

from pydantic import Field

from glaucofed_common.core.enums import Arm, Protocol
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.settings.study import SiteName, Study

SITE_MODEL_ARMS = (Arm.LOCAL, Arm.FINETUNED, Arm.MERGED)
"""The arms in which each site trains a model of its own."""


class Trial(ImmutableModel):
    """One assignment of sites and patients to training and testing.

    No field is set under `holdout`, or in the final trial of `kfold`, in which all patients train and none is tested.
    """

    fold: int | None = Field(None, ge=1)
    """Under `kfold`, the test fold."""
    unseen: SiteName | None = None
    """Under `leave-one-out`, the only test site. It is tested on all its patients, and does not train."""
    core: SiteName | None = None
    """Under `transfer`, the site that trains the core model."""

    @property
    def name(self) -> str:
        """The trial's subdirectory, or "" under a protocol with a single trial."""
        return f"fold-{self.fold}" if self.fold else f"without-{self.unseen}" if self.unseen else ""

    def get_training_sites(self, site_names: Iterable[str]) -> list[str]:
        """Return those of `site_names` that train in this trial.

        Args:
            site_names: Names of the study's sites.
        """
        return [name for name in site_names if name != self.unseen]

    def get_test_sites(self, site_names: Iterable[str]) -> list[str]:
        """Return those of `site_names` that are tested in this trial.

        Args:
            site_names: Names of the study's sites.
        """
        return [name for name in site_names if self.unseen in (None, name)]


def create_trials(study: Study, sites_by_size: Sequence[str]) -> tuple[Trial, ...]:
    """Return the trials of the study's protocol.

    Args:
        study: The study.
        sites_by_size: The site names, in descending order of size.

    Raises:
        GlaucofedError: If the protocol needs more sites, or `core_hospital` is not one of them.
    """
    if study.protocol == Protocol.HOLDOUT:
        return (Trial(),)
    if study.protocol == Protocol.KFOLD:
        return tuple(Trial(fold=fold) for fold in range(1, study.folds + 1))
    if len(sites_by_size) < 2:
        raise GlaucofedError(
            f"The {study.protocol} protocol needs two hospitals or more, but the study has {len(sites_by_size)}. "
            "Add a hospital, or choose another protocol."
        )
    if study.protocol == Protocol.LEAVE_ONE_OUT:
        return tuple(Trial(unseen=name) for name in sorted(sites_by_size))
    if study.core_hospital not in (None, *sites_by_size):
        raise GlaucofedError(f"core_hospital is {study.core_hospital!r}. Choose from: {', '.join(sites_by_size)}.")
    return (Trial(core=study.core_hospital or sites_by_size[0]),)


def get_final_trials(study: Study) -> tuple[Trial, ...]:
    """Return the trial that trains the final core model of a `kfold` study, or nothing for any other study.

    Args:
        study: The study.
    """
    return (Trial(),) if study.protocol == Protocol.KFOLD and study.core_arm else ()


def get_shared_arms(study: Study) -> tuple[Arm, ...]:
    """Return the arms that a test-only site tests: the core model's, and all others with one model for all sites.

    Args:
        study: The study.
    """
    return tuple(arm for arm in Arm if arm in (*study.arms, study.core_arm) and arm not in SITE_MODEL_ARMS)


def is_valid_trial(study: Study, trial: Trial) -> bool:
    """Return whether a trial can belong to a study.

    Args:
        study: The study.
        trial: The trial in a request.
    """
    if study.protocol == Protocol.LEAVE_ONE_OUT:
        return trial == Trial(unseen=trial.unseen)
    if study.protocol == Protocol.TRANSFER:
        return trial == Trial(core=trial.core)
    return trial in (Trial(), *create_trials(study, ()))
