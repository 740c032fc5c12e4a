"""A site's role in a run, and the partition that follows from it."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Self

from glaucofed_client.data.declared_splits import select_testable_samples
from glaucofed_client.data.exposure import Exposure, compute_exposure
from glaucofed_client.data.partition import Partition
from glaucofed_client.data.samples import Sample
from glaucofed_client.data.site import SiteDataset
from glaucofed_client.data.splits import exclude_samples
from glaucofed_client.labels.entries import Excluded
from glaucofed_common.core.enums import Protocol
from glaucofed_common.core.progress import Progress
from glaucofed_common.models.card import ModelCard, RunContext
from glaucofed_common.settings.study import Study


@dataclass(frozen=True)
class SiteRole:
    """What restricts the use of a site's patients in one run. The default is a training site without restrictions.

    Attributes:
        is_test_only: Whether the site is for external validation, so that all its patients are test patients.
        is_evaluation: Whether the run only tests `prior_model`.
        prior_model: The card of the initial or evaluated model. No patient that it or an ancestor has seen is tested.
    """

    is_test_only: bool = False
    is_evaluation: bool = False
    prior_model: ModelCard | None = None

    @classmethod
    def from_context(cls, context: RunContext, *, is_test_only: bool) -> Self:
        """Return a site's role in the run of a request.

        Args:
            context: Supplies the initial or evaluated model.
            is_test_only: The policy's `test_only`.
        """
        return cls(is_test_only, context.evaluated_model is not None, context.prior_model)

    def create_partition(
        self,
        dataset: SiteDataset,
        study: Study,
        progress: Progress,
        *,
        shared_digests: Container[str],
        expected_fingerprint: str | None,
    ) -> Partition:
        """Assign a site's patients for all trials of a study.

        Args:
            dataset: The site's samples.
            study: The protocol, split ratio and seed.
            progress: Receives notes on the assignment, and on any possible overlap with `prior_model`'s patients.
            shared_digests: As in `SiteDataset.create_partition`.
            expected_fingerprint: As in `SiteDataset.create_partition`.

        Raises:
            MissingRecordError: If `prior_model` was trained at this site, and the state directory has no record of it.
            GlaucofedError: If the split column applies, and puts a patient in two splits.
        """
        exposure = compute_exposure(self.prior_model, dataset, trust_site_name=True) if self.prior_model else None
        if self.is_test_only or self.is_evaluation:
            samples = dataset.samples
            if not self.is_test_only:
                samples = select_testable_samples(samples, dataset.site.name)
            partition = _create_test_partition(dataset, samples, study, shared_digests)
        else:
            partition = dataset.create_partition(
                _inherit_assignment(dataset, study, exposure) if exposure else study,
                progress,
                shared_digests=shared_digests,
                expected_fingerprint=expected_fingerprint,
            )
        if exposure:
            partition.exclude_seen_groups(exposure.groups, exposure.training_groups)
            for warning in exposure.warnings:
                progress.note(f"{dataset.site.name}: {warning}")
        return partition


def _create_test_partition(
    dataset: SiteDataset, samples: Sequence[Sample], study: Study, shared_digests: Container[str]
) -> Partition:
    test_groups = {sample.group for sample in samples}
    reserved_samples = (sample for sample in dataset.samples if sample.group not in test_groups)
    return Partition(
        site_name=dataset.site.name,
        cache=dataset.cache,
        samples=samples,
        exclusions=[*dataset.exclusions, *exclude_samples(reserved_samples, Excluded.RESERVED_FOR_TRAINING)],
        ledger=dataset.site.ledger,
        study=study,
        shared_digests=shared_digests,
        use_legacy_rules=False,
        is_test_only=True,
    )


def _inherit_assignment(dataset: SiteDataset, study: Study, exposure: Exposure) -> Study:
    """Return the study with the split seed of the oldest ancestor, so that its test patients remain test patients.

    An independent assignment would put most of them into training, and could test only the remainder.
    """
    if study.protocol == Protocol.KFOLD:
        return study
    for record in exposure.records:
        settings = record.split_settings
        if settings and settings.ratio == study.split and study.split_seed in (None, settings.seed):
            originals = exposure.matches[record.ledger_directory].originals
            dataset.site.ledger.import_assignment(record.ledger_directory, settings, originals)
            return study.model_copy(update={"split_seed": settings.seed})
    return study
