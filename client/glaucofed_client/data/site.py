"""A site, and the labelled dataset in its data directory."""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from glaucofed_client.compute.device import select_device
from glaucofed_client.data.ledger import Ledger
from glaucofed_client.data.loading import find_conflicting_digests, group_samples, load_samples
from glaucofed_client.data.partition import Partition
from glaucofed_client.data.samples import Sample
from glaucofed_client.data.splits import Split, exclude_samples
from glaucofed_client.datasets.catalog import detect_layout
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.labels.entries import Entry, Excluded
from glaucofed_client.labels.layout import Layout
from glaucofed_client.labels.normalization import normalize_id
from glaucofed_client.photographs.cache import CropCache
from glaucofed_client.photographs.similarity import DuplicatePair
from glaucofed_common.core.errors import GlaucofedError, format_list
from glaucofed_common.core.progress import SILENT, Progress
from glaucofed_common.models.card import Preprocessing
from glaucofed_common.settings.machine import Machine
from glaucofed_common.settings.study import Study
from glaucofed_common.settings.trials import Trial


@dataclass(frozen=True)
class Site:
    """One hospital's name, data directory and machine settings. It holds no open resource, so it can be pickled."""

    name: str
    data_directory: Path
    machine: Machine

    @property
    def ledger(self) -> Ledger:
        """The site's ledger in the machine's state directory."""
        return Ledger(self.machine.state, self.data_directory)

    def open_cache(self, preprocessing: Preprocessing | Study) -> CropCache:
        """Open the machine's crop cache.

        Args:
            preprocessing: The crop size and the localizer, which select the cache.
        """
        device = select_device(self.machine).torch_device
        return CropCache(self.machine.cache, preprocessing.crop_diameters, preprocessing.localizer, device)

    def load_dataset(
        self,
        preprocessing: Preprocessing | Study,
        progress: Progress = SILENT,
        *,
        layout: Layout | None = None,
        cache: CropCache | None = None,
    ) -> "SiteDataset":
        """Read the data directory, and crop the images that are not cached yet.

        Args:
            preprocessing: The crop size and the localizer.
            progress: Receives the progress of cropping, and the dataset's notes.
            layout: How labels and patient ids are read. By default it is detected.
            cache: The result of `open_cache(preprocessing)`, if several sites share one connection.

        Raises:
            GlaucofedError: If the labels or the disc corrections are invalid, or no image is usable.
        """
        layout = layout or detect_layout(self.data_directory)
        dataset = SiteDataset.from_site(self, layout, cache or self.open_cache(preprocessing), progress)
        _report_notes(self, dataset.notes, progress)
        if not dataset.samples:
            reason_counts = Counter(entry.problem for entry in dataset.exclusions)
            raise GlaucofedError(
                f"{self.data_directory} has no usable photograph. Correct or remove that directory. "
                "Its files were excluded as:"
                + format_list(f"{reason}: {file_count}" for reason, file_count in reason_counts.items())
            )
        return dataset


@dataclass(frozen=True)
class SiteDataset:
    """The samples and the excluded files of one site. It depends on no model and no message."""

    site: Site
    layout: Layout
    cache: CropCache
    all_samples: Sequence[Sample]
    """The gradable and the ungradable samples. Both link patients and are assigned to splits."""
    file_exclusions: Sequence[Entry]
    """The excluded entries that are not in `all_samples`."""
    conflicting_samples: Sequence[Sample] = ()
    """Copies of one image with opposite labels. Their entries are in `exclusions`."""
    duplicate_pairs: Sequence[DuplicatePair] = ()

    @classmethod
    def from_site(cls, site: Site, layout: Layout, cache: CropCache, progress: Progress) -> Self:
        """Read the data directory. Unlike `Site.load_dataset`, it reports no notes and accepts an empty result.

        Args:
            site: The site to read.
            layout: How labels and patient ids are read.
            cache: The cache that makes and stores the crops.
            progress: Receives the progress of cropping.

        Raises:
            GlaucofedError: If the labels or the disc corrections are invalid.
        """
        samples, exclusions = load_samples(site.data_directory, layout, cache, progress)
        duplicate_pairs = cache.find_duplicate_pairs(list(dict.fromkeys(sample.crop.digest for sample in samples)))
        return cls._from_samples(site, layout, cache, samples, exclusions, duplicate_pairs)

    @classmethod
    def _from_samples(
        cls,
        site: Site,
        layout: Layout,
        cache: CropCache,
        samples: Sequence[Sample],
        exclusions: Sequence[Entry],
        duplicate_pairs: Sequence[DuplicatePair],
    ) -> Self:
        samples = group_samples(samples, duplicate_pairs)
        conflicting_digests = find_conflicting_digests(samples, duplicate_pairs)
        conflicting_samples = [sample for sample in samples if sample.crop.digest in conflicting_digests]
        return cls(
            site=site,
            layout=layout,
            cache=cache,
            all_samples=[sample for sample in samples if sample.crop.digest not in conflicting_digests],
            file_exclusions=[*exclusions, *exclude_samples(conflicting_samples, Excluded.OPPOSITE_LABELS)],
            conflicting_samples=conflicting_samples,
            duplicate_pairs=duplicate_pairs,
        )

    @cached_property
    def samples(self) -> Sequence[Sample]:
        """The samples that can be trained on and scored."""
        return [sample for sample in self.all_samples if not sample.crop.defect]

    @cached_property
    def exclusions(self) -> Sequence[Entry]:
        """The entries of all other files, each with its reason."""
        ungradable_samples = (sample for sample in self.all_samples if sample.crop.defect)
        return [*self.file_exclusions, *(replace(s.entry, problem=s.crop.defect) for s in ungradable_samples)]

    @property
    def notes(self) -> list[str]:
        """The distinct warnings about how labels and patient ids were read. They contain patient data."""
        entries = [*(sample.entry for sample in self.samples), *self.exclusions]
        return sorted({note for entry in entries for note in entry.notes})

    @property
    def has_patient_ids(self) -> bool:
        """Whether any sample has a patient id."""
        return any(sample.entry.patient for sample in self.samples)

    def group_by_patient(self) -> dict[str, list[Sample]]:
        """Return the samples by normalized patient id. Samples without an id are omitted."""
        samples_by_patient = defaultdict(list)
        for sample in self.samples:
            if sample.entry.patient:
                samples_by_patient[normalize_id(sample.entry.patient)].append(sample)
        return samples_by_patient

    def create_partition(
        self,
        study: Study,
        progress: Progress = SILENT,
        *,
        shared_digests: Container[str] = (),
        expected_fingerprint: str | None = None,
    ) -> Partition:
        """Assign the patients for all trials of a study, and store the assignment and the image signatures.

        Args:
            study: The protocol, split ratio and seed.
            progress: Receives the partition's notes.
            shared_digests: The digests of the images that another simulated site has too.
            expected_fingerprint: The stored fingerprint of a run that is resumed. If an earlier version's samples
                or rules reproduce it, they apply. The caller must still compare the fingerprints.

        Raises:
            GlaucofedError: If the split column puts a patient in two splits.
        """
        dataset, use_legacy_rules = self, False
        if expected_fingerprint:
            dry_run_ledger = Ledger(self.site.machine.state, self.site.data_directory, is_dry_run=True)
            legacy_dataset = self._restore_legacy_dataset()
            for stored_dataset, is_legacy in ((legacy_dataset, True), (legacy_dataset, False), (self, True)):
                candidate = stored_dataset._assign_patients(
                    dry_run_ledger, study, shared_digests, use_legacy_rules=is_legacy
                )
                if candidate.compute_fingerprint() == expected_fingerprint:
                    dataset, use_legacy_rules = stored_dataset, is_legacy
                    break
        partition = dataset._assign_patients(self.site.ledger, study, shared_digests, use_legacy_rules=use_legacy_rules)
        _report_notes(self.site, partition.notes, progress)
        self.store_signatures()
        return partition

    def create_split(self, study: Study, trial: Trial, progress: Progress = SILENT) -> Split:
        """Assign the patients, store the assignment, and return the split of one trial.

        Args:
            study: The protocol, split ratio and seed.
            trial: One of the study's trials.
            progress: Receives the partition's notes.

        Raises:
            GlaucofedError: If the split column puts a patient in two splits.
        """
        partition = self._assign_patients(self.site.ledger, study)
        _report_notes(self.site, partition.notes, progress)
        return partition.get_split(trial)

    def store_signatures(self) -> None:
        """Copy the samples' image signatures to the ledger, so that modified copies can be recognized later.

        Raises:
            GlaucofedError: If the signature store is corrupt.
        """
        self.site.ledger.signatures.import_signatures(self.cache, (sample.crop.digest for sample in self.all_samples))

    def _restore_legacy_dataset(self) -> Self:
        """Return the dataset of version 0.2.0, which used ungradable images, but neither HEIC files nor insets."""
        all_samples = sorted([*self.all_samples, *self.conflicting_samples], key=lambda sample: sample.crop.digest)
        samples = [replace(s, crop=replace(s.crop, defect=None)) for s in all_samples if not s.crop.is_legacy_rejected]
        exclusions = [entry for entry in self.file_exclusions if entry.problem != Excluded.OPPOSITE_LABELS]
        exclusions += [
            replace(s.entry, problem=ImageRejection.LEGACY_REJECTED) for s in all_samples if s.crop.is_legacy_rejected
        ]
        digests = {sample.crop.digest for sample in samples}
        pairs = [pair for pair in self.duplicate_pairs if pair.first in digests and pair.second in digests]
        return self._from_samples(self.site, self.layout, self.cache, samples, exclusions, pairs)

    def _assign_patients(
        self, ledger: Ledger, study: Study, shared_digests: Container[str] = (), *, use_legacy_rules: bool = False
    ) -> Partition:
        return Partition(
            site_name=self.site.name,
            cache=self.cache,
            samples=self.all_samples,
            exclusions=self.file_exclusions,
            ledger=ledger,
            study=study,
            shared_digests=shared_digests,
            use_legacy_rules=use_legacy_rules,
        )


def _report_notes(site: Site, notes: Sequence[str], progress: Progress) -> None:
    for note in notes:
        progress.note(f"{site.name}: {note}")
