"""Find the patients that a model has seen, even if the data directory was moved, copied or re-encoded since."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path

from glaucofed_client.data.ledger import TrainingRecord
from glaucofed_client.data.matching import ImageMatches
from glaucofed_client.data.samples import Sample
from glaucofed_client.data.site import Site, SiteDataset
from glaucofed_client.labels.normalization import normalize_id
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.models.card import ModelCard, Provenance

_OVERLAP_WARNING = "Overlap with the model's training patients cannot be ruled out"


class MissingRecordError(GlaucofedError):
    """A model was trained at this site, and the state directory has no record of the patients that it saw."""


@dataclass(frozen=True)
class Exposure:
    """The overlap between a dataset and the data that a model or any of its ancestors has seen."""

    groups: frozenset[int]
    """The `Sample.group` values of the patients that were used for training or validation."""
    training_groups: frozenset[int]
    """The subset of `groups` that is not known to have been used only for validation, by every ancestor too."""
    records: Sequence[TrainingRecord]
    """The records that describe the dataset's site, the oldest first."""
    matches: Mapping[Path, ImageMatches]
    """The image matches by `TrainingRecord.ledger_directory`."""
    warnings: Sequence[str]
    """Each reason why `groups` may be incomplete."""


def compute_exposure(card: ModelCard, dataset: SiteDataset, *, trust_site_name: bool = False) -> Exposure:
    """Compare a dataset with the records of a model's lineage in all ledgers of the state directory.

    Images are matched against every record. Patient ids are matched only against the records of the same site, since
    different sites may use equal ids.

    Args:
        card: The model's card.
        dataset: The dataset to search.
        trust_site_name: Whether an equal site name identifies the same site, as it does within a federation.

    Raises:
        MissingRecordError: With `trust_site_name`, if the lineage names this site and no ledger has its record.
        GlaucofedError: If a file of a ledger is corrupt.
    """
    site, samples = dataset.site, dataset.samples
    ledger, digests = site.ledger, {sample.crop.digest for sample in samples}
    groups: set[int] = set()
    training_groups: set[int] = set()
    site_records: list[TrainingRecord] = []
    matches: dict[Path, ImageMatches] = {}
    warnings: list[str] = []
    for provenance in card.lineage:
        records, same_site_records = ledger.load_records(provenance, is_initial=provenance == card.lineage[0]), []
        for record in records:
            if record.ledger_directory not in matches:
                matches[record.ledger_directory] = ImageMatches.find_matches(record, digests, dataset.cache)
            image_matches = matches[record.ledger_directory]
            patient_ids: Set[str] = frozenset()
            has_same_name = trust_site_name and record.site_name == site.name
            if record.is_local or has_same_name or image_matches.is_same_collection:
                same_site_records.append(record)
                patient_ids = record.patient_ids - _find_reassigned_ids(record, image_matches, samples)
            groups |= _find_groups(samples, image_matches, record.digests, patient_ids)
            training_digests = record.digests - record.validation_digests
            training_patient_ids = patient_ids - record.validation_patient_ids
            training_groups |= _find_groups(samples, image_matches, training_digests, training_patient_ids)
        site_records += same_site_records
        if not same_site_records:
            if trust_site_name and site.name in provenance.hospitals:
                raise MissingRecordError(
                    f"The model was trained at {site.name} in run {provenance.run}, but {site.machine.state} has no "
                    "record of which patients it saw, so none can be tested. Use the state directory of that run "
                    "(--state or GLAUCOFED_STATE). If this is another hospital, give it another name."
                )
            unmatched_samples = [sample for sample in samples if sample.group not in groups]
            warnings += _describe_possible_overlap(provenance, records, site, unmatched_samples)
        warnings += _describe_missing_signatures(same_site_records or records, matches)
    return Exposure(
        frozenset(groups), frozenset(training_groups), site_records, matches, tuple(dict.fromkeys(warnings))
    )


def _find_groups(
    samples: Sequence[Sample], matches: ImageMatches, digests: Set[str], patient_ids: Set[str]
) -> set[int]:
    """Return the groups that match an image in `digests` or have an id in `patient_ids`."""
    groups = {sample.group for sample in samples if not matches.same_eye_images[sample.crop.digest].isdisjoint(digests)}
    return groups | _find_groups_by_id(samples, patient_ids)


def _find_groups_by_id(samples: Sequence[Sample], patient_ids: Set[str]) -> set[int]:
    normalized_ids = set(map(normalize_id, patient_ids))
    return {
        sample.group
        for sample in samples
        if sample.entry.patient and normalize_id(sample.entry.patient) in normalized_ids
    }


def _find_reassigned_ids(record: TrainingRecord, matches: ImageMatches, samples: Sequence[Sample]) -> set[str]:
    """Return the recorded ids that now name other images of the ledger, while all their recorded images have other ids.

    The patients who had these ids are found by their images, so the ids are no longer evidence of overlap.
    """
    originals_by_id: dict[str, set[str]] = defaultdict(set)
    for sample in samples:
        if sample.entry.patient:
            originals_by_id[normalize_id(sample.entry.patient)] |= matches.originals[sample.crop.digest]
    present_digests = {digest for originals in originals_by_id.values() for digest in originals}
    reassigned_ids = set()
    for patient_id in record.patient_ids:
        # A record of format version 1 does not store the images of each patient.
        recorded_digests = record.digests_by_patient.get(patient_id, record.digests)
        originals = originals_by_id[normalize_id(patient_id)]
        if originals and originals.isdisjoint(recorded_digests) and recorded_digests <= present_digests:
            reassigned_ids.add(patient_id)
    return reassigned_ids


def _describe_missing_signatures(
    records: Sequence[TrainingRecord], matches: Mapping[Path, ImageMatches]
) -> Iterator[str]:
    for record in records:
        if missing_count := len(record.digests & matches[record.ledger_directory].uncompared_digests):
            yield (
                f"{_OVERLAP_WARNING}: {record.ledger_directory} has no signature of {missing_count} photographs that "
                f"the model saw at {record.site_name}, so re-encoded copies of them are not recognised. To store the "
                "signatures, run `glaucofed evaluate` once on the original photographs."
            )


def _describe_possible_overlap(
    provenance: Provenance, records: Sequence[TrainingRecord], site: Site, unmatched_samples: Sequence[Sample]
) -> Iterator[str]:
    """Yield the warnings for a training of which no record describes `site`."""
    if missing_names := sorted(set(provenance.hospitals) - {record.site_name for record in records}):
        yield (
            f"{_OVERLAP_WARNING}: {site.machine.state} has no record of the patients that it saw at "
            f"{', '.join(missing_names)}. If these photographs come from there, set --state to the state directory "
            "that was used in training. At any other hospital, there is no overlap."
        )
    for record in records:
        if equal_id_count := len(_find_groups_by_id(unmatched_samples, record.patient_ids)):
            evidence = f"{equal_id_count} patients here have ids that the model saw at {record.site_name}"
        elif record.site_name == site.name:
            evidence = f"the model trained at a hospital that was also called {site.name}"
        else:
            continue
        yield f"{_OVERLAP_WARNING}: {evidence}. The photographs differ, so this was assumed to be another hospital."
