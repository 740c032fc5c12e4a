"""The assignment of a site's patients for all trials of a protocol."""

import hashlib
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence, Set
from dataclasses import replace

from glaucofed_client.data.assignment import PatientGroup, assign_groups, find_reassigned_keys
from glaucofed_client.data.declared_splits import get_declared_splits
from glaucofed_client.data.ledger import Ledger, SplitSettings
from glaucofed_client.data.samples import Sample
from glaucofed_client.data.splits import Split, exclude_samples
from glaucofed_client.labels.entries import Entry, Excluded
from glaucofed_client.photographs.cache import CropCache
from glaucofed_common.core.enums import Protocol, SplitName
from glaucofed_common.settings.study import Study
from glaucofed_common.settings.trials import Trial, create_trials


class Partition:
    """Disjoint parts of a site's samples, from which each trial's `Split` is derived.

    The parts are the folds under `kfold`, and otherwise training, validation and test. They follow the label sheet's
    split column if there is one. `SiteDataset.create_partition` creates instances.

    Args:
        site_name: The site's name.
        cache: The cache that holds the crops of `samples`.
        samples: The site's samples.
        exclusions: The site's excluded entries.
        ledger: The stored assignments, which are extended.
        study: The protocol, split ratio and seed.
        shared_digests: The digests of images that another site has too. Their patients are excluded from validation
            and testing.
        use_legacy_rules: Reproduce the split of version 0.2.0 and earlier, to resume a run. Those versions ignore the
            split column and reassigned ids, and allow `shared_digests` in validation.
        is_test_only: Whether all of `samples` are test samples. The split column and `ledger` are then ignored.

    Raises:
        GlaucofedError: If the split column puts a patient in two splits.
    """

    def __init__(
        self,
        *,
        site_name: str,
        cache: CropCache,
        samples: Sequence[Sample],
        exclusions: Sequence[Entry],
        ledger: Ledger,
        study: Study,
        shared_digests: Container[str],
        use_legacy_rules: bool,
        is_test_only: bool = False,
    ) -> None:
        self._site_name, self._cache, self.study = site_name, cache, study
        self._use_legacy_rules, self.is_test_only = use_legacy_rules, is_test_only
        self._seen_groups: Set[int] = frozenset()
        self._trained_groups: Set[int] = frozenset()
        self._shared_groups = {sample.group for sample in samples if sample.crop.digest in shared_digests}
        self._declared_splits = {} if use_legacy_rules or is_test_only else get_declared_splits(samples, site_name)
        self._exclusions = list(exclusions)
        self._splits: dict[Trial, Split] = {}
        self.notes: list[str] = []
        """Messages for the user on how the patients were assigned."""
        settings = SplitSettings.from_study(study)
        if is_test_only:
            is_kfold = study.protocol == Protocol.KFOLD
            self._parts = _divide_samples(samples, settings.ratio, settings.seed) if is_kfold else [list(samples)]
        elif study.protocol == Protocol.KFOLD:
            test_groups = {group for group, name in self._declared_splits.items() if name == SplitName.TEST}
            test_samples = [sample for sample in samples if sample.group in test_groups]
            self._exclusions += exclude_samples(test_samples, Excluded.RESERVED_FOR_TEST)
            fold_samples = [sample for sample in samples if sample.group not in test_groups]
            self._parts = self._assign_parts(fold_samples, ledger, settings)
        elif self._declared_splits:
            self._parts = self._assign_declared_parts(samples, ledger, settings)
        else:
            self._parts = self._assign_parts(samples, ledger, settings)
        # Ungradable samples are assigned too, so that the split does not depend on the thresholds of gradability.
        ungradable_samples = (sample for sample in self.samples if sample.crop.defect)
        self._exclusions += [replace(sample.entry, problem=sample.crop.defect) for sample in ungradable_samples]
        self._parts = [[sample for sample in part if not sample.crop.defect] for part in self._parts]
        if not is_test_only and any(sample.entry.split for sample in samples):
            self.notes.append(self._describe_split_column(samples))

    def __len__(self) -> int:
        """Return the number of samples in all parts."""
        return sum(map(len, self._parts))

    @property
    def samples(self) -> list[Sample]:
        """The samples of all parts."""
        return [sample for part in self._parts for sample in part]

    def exclude_seen_groups(self, seen_groups: Set[int], trained_groups: Set[int]) -> None:
        """Keep the patients that an earlier model has seen out of testing, and its training patients out of validation.

        Args:
            seen_groups: The `Sample.group` values that it used for training or validation.
            trained_groups: The subset that it used for training. These move from validation to training.
        """
        self._seen_groups, self._trained_groups, self._splits = seen_groups, trained_groups, {}

    def list_test_samples(self) -> list[Sample]:
        """Return the samples that are tested in any trial of the study."""
        trials: Sequence[Trial] = [
            Trial(unseen=self._site_name if self.study.protocol == Protocol.LEAVE_ONE_OUT else None)
        ]
        if self.study.protocol == Protocol.KFOLD:
            trials = create_trials(self.study, ())
        return [sample for trial in trials for sample in self.get_split(trial).test]

    def get_split(self, trial: Trial) -> Split:
        """Return the site's split in one trial.

        Args:
            trial: One of the study's trials.
        """
        if trial not in self._splits:
            self._splits[trial] = self._create_split(trial)
        return self._splits[trial]

    def compute_fingerprint(self) -> str:
        """Hash the images, labels, groups, disc corrections and parts. File paths do not affect the result.

        Runs store the fingerprint to detect changed data when they resume, so the hashed text must not change.
        """
        parts = [[(sample.crop.digest, sample.is_positive, sample.group) for sample in part] for part in self._parts]
        crops = (sample.crop for part in self._parts for sample in part)
        corrections = [(crop.digest, crop.disc) for crop in crops if crop.is_corrected]
        # Under these conditions, the legacy rules derive different splits from equal parts.
        rules = ["rules 2"] if self._declared_splits or (self._shared_groups and not self._use_legacy_rules) else []
        if self.is_test_only:
            rules.append("test only")
        if self._seen_groups:
            rules.append(f"seen {sorted(self._seen_groups)}, trained {sorted(self._trained_groups)}")
        hash_input = repr([*parts, *sorted(self._shared_groups), *corrections, *rules])
        return hashlib.sha256(hash_input.encode()).hexdigest()[:32]

    def _assign_parts(self, samples: Sequence[Sample], ledger: Ledger, settings: SplitSettings) -> list[list[Sample]]:
        """Assign by `ledger`, and exclude each sample with a key that is stored in another part than its group."""
        samples_by_group, groups = _collect_groups(samples)
        sample_keys = [] if self._use_legacy_rules else [sample.keys for sample in samples]
        part_indices, stored_splits = ledger.assign_groups(groups, settings, sample_keys)
        if reassigned_keys := find_reassigned_keys(sample_keys, stored_splits):
            self.notes.append(
                f"{len(reassigned_keys)} patient ids now name photographs from another split. "
                "The photographs keep their splits."
            )
        parts: list[list[Sample]] = [[] for _ in settings.ratio]
        for group_samples, part_index in zip(samples_by_group, part_indices, strict=True):
            for sample in group_samples:
                if all(stored_splits[key] == part_index or key in reassigned_keys for key in sample.keys):
                    parts[part_index].append(sample)
                else:
                    self._exclusions += exclude_samples([sample], Excluded.ACROSS_SPLIT)
        return parts

    def _assign_declared_parts(
        self, samples: Sequence[Sample], ledger: Ledger, settings: SplitSettings
    ) -> list[list[Sample]]:
        """Follow the split column. If it lacks test, draw that from empty cells; if validation, from training."""
        splits = {sample.group: self._declared_splits.get(sample.group, SplitName.TRAIN) for sample in samples}
        if SplitName.TEST not in self._declared_splits.values():
            undeclared_samples = [sample for sample in samples if sample.group not in self._declared_splits]
            splits |= dict.fromkeys(_draw_last_part(undeclared_samples, ledger, settings), SplitName.TEST)
        if SplitName.VALIDATION not in self._declared_splits.values():
            training_samples = [sample for sample in samples if splits[sample.group] == SplitName.TRAIN]
            validation_groups = _draw_last_part(training_samples, ledger, settings.get_validation_settings())
            splits |= dict.fromkeys(validation_groups, SplitName.VALIDATION)
        return [[sample for sample in samples if splits[sample.group] == split_name] for split_name in SplitName]

    def _describe_split_column(self, samples: Sequence[Sample]) -> str:
        if self._use_legacy_rules:
            return (
                "This run resumes with the split that it began with, and not with the label sheet's split column. "
                "A new study will use the column."
            )
        message, declared_values = "The label sheet's split column is used.", set(self._declared_splits.values())
        if self.study.protocol == Protocol.KFOLD:
            return f"{message} Its test patients are excluded, and all others are divided into folds."
        if undeclared_count := len({sample.group for sample in samples} - self._declared_splits.keys()):
            outcome = "count as train" if SplitName.TEST in declared_values else "are divided into train and test"
            message += f" {undeclared_count} patients have no value there, and {outcome}."
        elif SplitName.TEST not in declared_values:
            message += " It has no test patients."
        if SplitName.VALIDATION not in declared_values:
            message += " Validation patients are drawn from train."
        if self.study.protocol == Protocol.LEAVE_ONE_OUT:
            message += " Its test patients never train, and all patients are tested when this hospital is left out."
        return message

    def _create_split(self, trial: Trial) -> Split:
        train, validation, test = self._combine_parts(trial)
        exclusions = list(self._exclusions)
        if self._declared_splits and trial.unseen not in (None, self._site_name):
            exclusions += exclude_samples(self._parts[2], Excluded.RESERVED_FOR_TEST)

        def exclude_shared_samples(samples: Sequence[Sample]) -> list[Sample]:
            shared_samples = (sample for sample in samples if sample.group in self._shared_groups)
            exclusions.extend(exclude_samples(shared_samples, Excluded.AT_TWO_HOSPITALS))
            return [sample for sample in samples if sample.group not in self._shared_groups]

        if not self._use_legacy_rules:
            validation = exclude_shared_samples(validation)
        test = exclude_shared_samples(test)
        seen_samples = (sample for sample in test if sample.group in self._seen_groups)
        exclusions += exclude_samples(seen_samples, Excluded.SEEN_BY_MODEL)
        test = [sample for sample in test if sample.group not in self._seen_groups]
        train = [*train, *(sample for sample in validation if sample.group in self._trained_groups)]
        validation = [sample for sample in validation if sample.group not in self._trained_groups]
        return Split(self._site_name, self._cache, train, validation, test, exclusions)

    def _combine_parts(self, trial: Trial) -> Sequence[list[Sample]]:
        """Return the training, validation and test samples of `trial`, including those that another site has too."""
        if self.study.protocol == Protocol.KFOLD and not trial.fold:
            return [] if self.is_test_only else self.samples, [], []
        if self.is_test_only:
            return [], [], self._parts[(trial.fold or 1) - 1] if trial.unseen in (None, self._site_name) else []
        if trial.fold:
            samples = (sample for fold, part in enumerate(self._parts, 1) if fold != trial.fold for sample in part)
            seed = self.study.resolved_split_seed + trial.fold
            return *_divide_samples(samples, self.study.split[:2], seed), self._parts[trial.fold - 1]
        train, validation, test = self._parts
        if trial.unseen == self._site_name:
            return [], [], [*train, *validation, *test]
        if trial.unseen:
            return train if self._declared_splits else [*train, *test], validation, []
        return self._parts


def _divide_samples(samples: Iterable[Sample], ratio: Sequence[int], seed: int) -> list[list[Sample]]:
    """Return one part for each element of `ratio`, by an assignment that is not stored."""
    samples_by_group, groups = _collect_groups(samples)
    parts: list[list[Sample]] = [[] for _ in ratio]
    for group_samples, part_index in zip(samples_by_group, assign_groups(groups, ratio, seed, {}), strict=True):
        parts[part_index] += group_samples
    return parts


def _draw_last_part(samples: Sequence[Sample], ledger: Ledger, settings: SplitSettings) -> list[int]:
    """Return the `Sample.group` values that `ledger` assigns to the last part of `settings.ratio`."""
    samples_by_group, groups = _collect_groups(samples)
    part_indices, _ = ledger.assign_groups(groups, settings, [sample.keys for sample in samples])
    return [
        group_samples[0].group
        for group_samples, part_index in zip(samples_by_group, part_indices, strict=True)
        if part_index == len(settings.ratio) - 1
    ]


def _collect_groups(samples: Iterable[Sample]) -> tuple[list[list[Sample]], list[PatientGroup]]:
    """Return the samples of each group and its `PatientGroup`, in the same order."""
    samples_by_group = defaultdict(list)
    for sample in samples:
        samples_by_group[sample.group].append(sample)
    groups = [
        PatientGroup(
            keys=frozenset(key for sample in group_samples for key in sample.keys),
            is_positive=any(sample.is_positive for sample in group_samples),
        )
        for group_samples in samples_by_group.values()
    ]
    return list(samples_by_group.values()), groups
