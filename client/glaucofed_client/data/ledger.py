"""A site's persistent record of each patient's split, and of the patients that each run's models have seen."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from filelock import BaseFileLock, FileLock

from glaucofed_client.data.assignment import PatientGroup, assign_groups, find_reassigned_keys
from glaucofed_client.data.samples import IMAGE_KEY_PREFIX, PATIENT_KEY_PREFIX, Sample, format_patient_key
from glaucofed_client.data.signature_store import SignatureStore
from glaucofed_common.core.enums import Protocol
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.schema import ImmutableModel
from glaucofed_common.core.storage import create_directories
from glaucofed_common.models.card import ModelCard, Provenance, RunContext
from glaucofed_common.settings.study import Study

_THREE_WAY_SPLIT_FILE = re.compile(r"split-(\d+)-(\d+)-(\d+)-seed-(\d+)\.json")
_TRAIN_INDEX, _VALIDATION_INDEX = 0, 1


class SplitSettings(ImmutableModel):
    """The settings that identify one stored assignment."""

    ratio: tuple[int, ...]
    seed: int
    divides_declared_training_set: bool = False

    @classmethod
    def from_study(cls, study: Study) -> Self:
        """Return the settings of a study's assignment: into folds, or into training, validation and test.

        Args:
            study: Supplies the protocol, the ratio and the seed.
        """
        ratio = (1,) * study.folds if study.protocol == Protocol.KFOLD else study.split
        return cls(ratio=ratio, seed=study.resolved_split_seed)

    @property
    def file_name(self) -> str:
        """The name of the assignment's file in a ledger."""
        prefix = "split-declared" if self.divides_declared_training_set else "split"
        return f"{prefix}-{'-'.join(map(str, self.ratio))}-seed-{self.seed}.json"

    def get_validation_settings(self) -> "SplitSettings":
        """Return the settings that draw validation patients from the training patients of a split column."""
        return SplitSettings(ratio=self.ratio[:2], seed=self.seed, divides_declared_training_set=True)


class _StoredAssignment(ImmutableModel):
    """The format of `split-*.json`."""

    format_version: Literal[1] = 1
    sides: Mapping[str, int] = {}
    """The split index of each patient key and image key."""


class _StoredRecord(ImmutableModel):
    """The format of `seen/*.json`. `TrainingRecord` describes the fields."""

    format_version: Literal[1, 2] = 2
    """Version 2 adds the fields that have defaults."""
    hospital: str
    patients: tuple[str, ...]
    photographs: tuple[str, ...]
    digests_by_patient: Mapping[str, tuple[str, ...]] = {}
    validation_patients: tuple[str, ...] = ()
    validation_digests: tuple[str, ...] = ()
    split: SplitSettings | None = None


@dataclass(frozen=True)
class TrainingRecord:
    """The patients and images that one training used at one site, for training or for validation."""

    site_name: str
    patient_ids: frozenset[str]
    digests: frozenset[str]
    digests_by_patient: Mapping[str, frozenset[str]]
    """Empty in format version 1."""
    validation_patient_ids: frozenset[str]
    """The subset of `patient_ids` that is known to have been used only for validation."""
    validation_digests: frozenset[str]
    """The same subset of `digests`."""
    split_settings: SplitSettings | None
    """The assignment into training, validation and test that the training followed. None under `kfold`."""
    ledger_directory: Path
    """The ledger that holds the record."""
    is_local: bool
    """Whether that is the ledger that loaded it, which means that the data directory had the same path."""

    def load_ledger_digests(self) -> set[str]:
        """Return `digests` and those of all images that the record's ledger ever assigned, including test images."""
        paths = self.ledger_directory.glob("split-*.json")
        keys = (key for path in paths for key in _StoredAssignment.load_json(path).sides)
        return {key.removeprefix(IMAGE_KEY_PREFIX) for key in keys if key.startswith(IMAGE_KEY_PREFIX)} | self.digests


class Ledger:
    """The assignments, training records and image signatures of one site.

    A method that reads a corrupt file raises `GlaucofedError`.

    Args:
        state_directory: The machine's state directory, which holds the ledgers of all its sites.
        data_directory: The site's data directory. Its resolved path identifies the ledger.
        is_dry_run: Whether `assign_groups` leaves the stored assignment unchanged.
    """

    def __init__(self, state_directory: Path, data_directory: Path, *, is_dry_run: bool = False) -> None:
        self._data_directory, self._is_dry_run = data_directory, is_dry_run
        self._directory = state_directory / "hospitals" / hash_path(data_directory)
        self.signatures = SignatureStore(self._directory)

    def assign_groups(
        self, groups: Sequence[PatientGroup], settings: SplitSettings, sample_keys: Sequence[Sequence[str]]
    ) -> tuple[list[int], Mapping[str, int]]:
        """Extend a stored assignment. The split of a stored key never changes.

        Args:
            groups: The patients to assign.
            settings: The assignment to extend.
            sample_keys: `Sample.keys` of each sample, from which reassigned patient ids are detected and ignored.

        Returns:
            The split index of each group, and that of each key. They differ if a new id or duplicate links patients
            of different splits.
        """
        path = self._directory / settings.file_name
        with self._create_lock():
            stored_splits = _load_assignment(path)
            reassigned_keys = find_reassigned_keys(sample_keys, stored_splits)
            valid_splits = {key: index for key, index in stored_splits.items() if key not in reassigned_keys}
            split_indices = assign_groups(groups, settings.ratio, settings.seed, valid_splits)
            new_splits = {key: index for group, index in zip(groups, split_indices, strict=True) for key in group.keys}
            merged_splits = new_splits | dict(stored_splits)
            if merged_splits != stored_splits and not self._is_dry_run:
                _StoredAssignment(sides=merged_splits).save_json(path)
        return split_indices, merged_splits

    def record_split(
        self,
        context: RunContext,
        site_name: str,
        training_samples: Sequence[Sample],
        validation_samples: Sequence[Sample],
    ) -> None:
        """Record the patients and images that the models of one trial use.

        Args:
            context: The run and the trial.
            site_name: The site's name in the run.
            training_samples: The samples that may change the weights.
            validation_samples: The samples that only select a round and a threshold.
        """
        samples, study = [*training_samples, *validation_samples], context.study
        digests_by_patient = defaultdict(set)
        for sample in samples:
            if sample.entry.patient:
                digests_by_patient[sample.entry.patient].add(sample.crop.digest)
        validation_patient_ids = {sample.entry.patient for sample in validation_samples if sample.entry.patient}
        _StoredRecord(
            hospital=site_name,
            patients=tuple(sorted(digests_by_patient)),
            photographs=tuple(sorted({sample.crop.digest for sample in samples})),
            digests_by_patient={patient: tuple(sorted(digests)) for patient, digests in digests_by_patient.items()},
            validation_patients=tuple(sorted(validation_patient_ids)),
            validation_digests=tuple(sorted({sample.crop.digest for sample in validation_samples})),
            split=None if study.protocol == Protocol.KFOLD else SplitSettings.from_study(study),
        ).save_json(self._get_record_path(context.run, context.trial.name))

    def load_records(self, provenance: Provenance, *, is_initial: bool = False) -> list[TrainingRecord]:
        """Return the records of one training from every ledger in the state directory, not only from this one.

        Args:
            provenance: One element of a model's lineage.
            is_initial: Whether it is the first element, which a study trained.
        """
        file_name, records = self._get_record_path(provenance.run, provenance.trial).name, []
        for path in sorted(self._directory.parent.glob(f"*/seen/{file_name}")):
            directory, stored = path.parents[1], _StoredRecord.load_json(path)
            if stored.hospital not in provenance.hospitals:
                continue
            if stored.format_version == 1 and not provenance.trial:
                stored = _migrate_record(stored, directory, infer_validation=is_initial)
            record = TrainingRecord(
                site_name=stored.hospital,
                patient_ids=frozenset(stored.patients),
                digests=frozenset(stored.photographs),
                digests_by_patient={key: frozenset(digests) for key, digests in stored.digests_by_patient.items()},
                validation_patient_ids=frozenset(stored.validation_patients),
                validation_digests=frozenset(stored.validation_digests),
                split_settings=stored.split,
                ledger_directory=directory,
                is_local=directory == self._directory,
            )
            records.append(record)
        return records

    def import_assignment(
        self, source_directory: Path, settings: SplitSettings, originals: Mapping[str, Set[str]]
    ) -> None:
        """Add another ledger's assignment to this ledger's, whose keys take precedence.

        Args:
            source_directory: The ledger to copy from. It may be this one.
            settings: The assignment to copy.
            originals: For each current image, the source's images of which it is a copy. It inherits their split.
        """
        for file_name in (settings.file_name, settings.get_validation_settings().file_name):
            source_splits = _load_assignment(source_directory / file_name)
            inherited_splits = {}
            for digest, original_digests in originals.items():
                keys = (IMAGE_KEY_PREFIX + original for original in original_digests)
                if split_indices := [source_splits[key] for key in keys if key in source_splits]:
                    inherited_splits[IMAGE_KEY_PREFIX + digest] = min(split_indices)
            if source_splits:
                path = self._directory / file_name
                with self._create_lock():
                    merged_splits = {**inherited_splits, **source_splits, **_load_assignment(path)}
                    _StoredAssignment(sides=merged_splits).save_json(path)

    def load_patient_ids(self, card: ModelCard) -> set[str]:
        """Return the ids of this site's patients that a model or its ancestors used for training or validation.

        The result is empty only if the model is known not to have been trained at this site.

        Args:
            card: The model's card.

        Raises:
            GlaucofedError: If the ledger has no record of the model's run, or the record has no patient ids.
        """
        path = self._get_record_path(card.provenance.run, card.provenance.trial)
        if not path.exists():
            raise GlaucofedError(
                f"{self._data_directory} is not the path of a data directory that took part in this model's run on "
                "this machine. Pass the data directory and the state directory that were used in training."
            )
        stored = _StoredRecord.load_json(path)
        if not any(stored.hospital in provenance.hospitals for provenance in card.lineage):
            return set()
        records = (record for provenance in card.lineage for record in self.load_records(provenance))
        if not (patient_ids := {key for record in records if record.is_local for key in record.patient_ids}):
            raise GlaucofedError(
                f"{self._data_directory} has no patient ids. The run's splits.csv lists the photographs that were used."
            )
        return patient_ids

    def _create_lock(self) -> BaseFileLock:
        create_directories(self._directory)
        return FileLock(self._directory / "lock")

    def _get_record_path(self, run_id: str, trial_name: str) -> Path:
        return self._directory / "seen" / f"{hashlib.sha256((run_id + trial_name).encode()).hexdigest()[:16]}.json"


def hash_path(path: Path) -> str:
    """Return a file name that identifies a path. Stored ledgers are named by it, so it must not change.

    Args:
        path: Any path. Symbolic links are resolved.
    """
    return hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:16]


def _load_assignment(path: Path) -> Mapping[str, int]:
    """Load an assignment, and add the current normalized form of each patient id that an earlier version stored."""
    stored_splits = _StoredAssignment.load_json(path).sides if path.exists() else {}
    normalized_splits: dict[str, int] = {}
    for key, index in stored_splits.items():
        if key.startswith(PATIENT_KEY_PREFIX):
            normalized_key = format_patient_key(key.removeprefix(PATIENT_KEY_PREFIX))
            normalized_splits[normalized_key] = min(index, normalized_splits.get(normalized_key, index))
    return {**normalized_splits, **stored_splits}


def _migrate_record(record: _StoredRecord, directory: Path, *, infer_validation: bool) -> _StoredRecord:
    """Infer the fields that format version 1 omits from the assignments that the record is consistent with.

    The study followed an unknown one of them, so a key counts as validation only if it does in all of them.
    """
    image_keys, candidates = [IMAGE_KEY_PREFIX + digest for digest in record.photographs], {}
    for path in sorted(directory.glob("split-*.json")):
        match, splits = _THREE_WAY_SPLIT_FILE.fullmatch(path.name), _load_assignment(path)
        if match and all(splits.get(key) in (_TRAIN_INDEX, _VALIDATION_INDEX) for key in image_keys):
            *ratio, seed = map(int, match.groups())
            candidates[SplitSettings(ratio=tuple(ratio), seed=seed)] = splits
    if not candidates:
        return record

    def is_validation(key: str) -> bool:
        return infer_validation and all(splits.get(key) == _VALIDATION_INDEX for splits in candidates.values())

    patient_ids = (patient_id for patient_id in record.patients if is_validation(format_patient_key(patient_id)))
    digests = (digest for digest in record.photographs if is_validation(IMAGE_KEY_PREFIX + digest))
    inferred_fields = {
        "split": next(iter(candidates)),
        "validation_patients": tuple(patient_ids),
        "validation_digests": tuple(digests),
    }
    return record.model_copy(update=inferred_fields)
