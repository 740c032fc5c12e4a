"""`summary.json`: everything that the server received in a study, and the only input of its tables and report."""

from collections.abc import Container, Iterator, Mapping
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import model_validator

from glaucofed_common.core.enums import POOLED, Arm
from glaucofed_common.core.schema import ImmutableModel, merge_nested
from glaucofed_common.models.card import RunContext
from glaucofed_common.settings.migrations import IMPLIED_BY_VERSION_1
from glaucofed_common.settings.trials import Trial
from glaucofed_common.statistics.comparisons import AucDifference
from glaucofed_common.statistics.estimates import Estimate
from glaucofed_common.statistics.evaluation import EvaluationResults
from glaucofed_common.statistics.performance import Performance
from glaucofed_common.statistics.selection import ValidationResult
from glaucofed_common.training.rounds import Absence
from glaucofed_common.wire.replies import Description, Trained
from glaucofed_server.runs.costs import Cost

TrainingsByArm = Mapping[Arm, Mapping[str, Trained]]
"""Training records by arm and site name. The key of a model that all sites share is `POOLED`."""


class CoreRecord(ImmutableModel):
    """The training history of the core model."""

    training: Trained
    validation: Mapping[str, ValidationResult]
    """The final model's validation result at each site, computed in full precision."""
    absences: tuple[Absence, ...]


class TrialRecord(ImmutableModel):
    """The site descriptions and training records of one trial."""

    trial: Trial
    hospitals: Mapping[str, Description]
    core: CoreRecord | None
    trainings: TrainingsByArm

    def get_training(self, arm: Arm, site_name: str) -> Trained | None:
        """Return the training record of the model that a site uses in an arm, or None if there is no such model.

        Args:
            arm: The arm to look up.
            site_name: The site. Without a model for this site, the arm's shared model is used.
        """
        trainings = self.trainings.get(arm, {})
        return trainings.get(site_name, trainings.get(POOLED))

    def select_sites(self, site_names: Container[str]) -> Self:
        """Return a copy with only the shared models and the listed sites.

        Args:
            site_names: The sites that were not removed before the study ended.
        """
        trainings = {
            arm: {name: training for name, training in arm_trainings.items() if name in site_names or name == POOLED}
            for arm, arm_trainings in self.trainings.items()
        }
        descriptions = {name: description for name, description in self.hospitals.items() if name in site_names}
        return self.model_copy(update={"hospitals": descriptions, "trainings": trainings})


class MatrixCell(ImmutableModel):
    """The test AUC of one site's model at one site."""

    arm: Arm
    trained_at: str
    tested_at: str
    auc: Estimate | None


class RemoteDifference(ImmutableModel):
    """On the test patients of `tested_at`, the AUC of the `arm` model of `trained_at` minus that of its local model."""

    arm: Arm
    trained_at: str
    """A site other than `tested_at`, or `MEAN` for the mean over those sites."""
    tested_at: str
    difference: AucDifference


class Summary(ImmutableModel):
    """A finished study. `data`, `versions` and `device` are copied from its manifest."""

    format_version: Literal[1, 2, 3] = 3
    context: RunContext
    data: Mapping[str, str]
    versions: Mapping[str, str]
    device: str
    records: tuple[TrialRecord, ...]
    findings: Mapping[str, EvaluationResults]
    """Each site's results on its test set, by site name."""
    costs: Mapping[str, Cost]
    matrix: tuple[MatrixCell, ...] = ()
    remote_differences: tuple[RemoteDifference, ...] = ()
    final_model: CoreRecord | None = None
    """Under `kfold`, the core model that all patients trained. `validation` is that of the out-of-fold scores."""
    skipped_hospitals: Mapping[str, str] = {}
    """The reason why a site is missing from an evaluation, by name. It completes the phrase "the site gave"."""

    @model_validator(mode="before")
    @classmethod
    def _migrate_version_1(cls, values: Any) -> Any:
        if values.get("format_version") != 1:
            return values
        return merge_nested({"context": {"study": IMPLIED_BY_VERSION_1}}, values)

    @property
    def site_descriptions(self) -> Mapping[str, Description]:
        """The descriptions from the first trial. Only the split sizes differ between trials."""
        return self.records[0].hospitals

    @property
    def external_sites(self) -> list[str]:
        """The test-only sites, which means and pooled results exclude. Empty if all sites are test-only."""
        names = [name for name, description in self.site_descriptions.items() if description.test_only]
        return names if len(names) < len(self.site_descriptions) else []

    @property
    def member_sites(self) -> list[str]:
        """The names of the sites with results that are not in `external_sites`."""
        external_sites = self.external_sites
        return [name for name in self.findings if name not in external_sites]

    @property
    def tested_arms(self) -> list[Arm]:
        """The study's arms, and the core model's if only the test-only sites tested it."""
        return [arm for arm in Arm if any(arm in evaluation.performance for evaluation in self.findings.values())]

    @property
    def fully_withheld_sites(self) -> list[str]:
        """The names of the sites that withheld their whole test set."""
        return [
            name
            for name, evaluation in self.findings.items()
            if evaluation.withheld and not evaluation.first_performance.accuracy.n
        ]

    def get_performances(self, arm: Arm) -> dict[str, Performance]:
        """Return the test performance of each member, of all members under `POOLED`, and of each test-only site.

        Args:
            arm: One of `tested_arms`. A site that did not test it has no entry.
        """
        member_performances, external_performances = (
            {name: self.findings[name].performance[arm] for name in names if arm in self.findings[name].performance}
            for names in (self.member_sites, self.external_sites)
        )
        if member_performances:
            member_performances[POOLED] = Performance.pool_sites(list(member_performances.values()))
        return member_performances | external_performances

    def iterate_trainings(self, arm: Arm) -> Iterator[tuple[str, Trained]]:
        """Yield the site name, or `POOLED`, and the training record of each model in every trial.

        Args:
            arm: The arm to look up. One that is not in the study yields nothing.
        """
        for record in self.records:
            yield from record.trainings.get(arm, {}).items()

    def count_steps(self, arm: Arm) -> int:
        """Return the number of training steps, summed over sites and trials.

        Args:
            arm: The arm to look up.
        """
        return sum(training.rounds[-1].steps for _, training in self.iterate_trainings(arm))

    def compute_validation_auc(self, arm: Arm) -> float | None:
        """Return the mean validation AUC at the selected rounds, or None if no site has enough validation patients.

        Args:
            arm: The arm to look up.
        """
        aucs = [
            metrics.mean_validation_auc
            for _, training in self.iterate_trainings(arm)
            for metrics in training.rounds
            if metrics.number == training.chosen and metrics.mean_validation_auc is not None
        ]
        return fmean(aucs) if aucs else None
