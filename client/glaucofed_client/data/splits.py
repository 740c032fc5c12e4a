"""The training, validation and test samples of one site in one trial."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from glaucofed_client.data.samples import Sample, create_label_scores
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.labels.entries import Entry, Excluded
from glaucofed_client.photographs.cache import CropCache
from glaucofed_common.core.enums import OK, SplitName
from glaucofed_common.core.storage import write_csv
from glaucofed_common.statistics.scores import Scores


@dataclass(frozen=True)
class Split:
    """The samples of one site by their role in one trial, with the cache that holds their crops."""

    site_name: str
    cache: CropCache
    train: Sequence[Sample]
    validation: Sequence[Sample]
    test: Sequence[Sample] = ()
    exclusions: Sequence[Entry] = ()

    @property
    def samples_by_split(self) -> Mapping[SplitName, Sequence[Sample]]:
        """The training, validation and test samples, in that order."""
        return {SplitName.TRAIN: self.train, SplitName.VALIDATION: self.validation, SplitName.TEST: self.test}

    @property
    def development_samples(self) -> list[Sample]:
        """The training and validation samples: all that influence a model."""
        return [*self.train, *self.validation]

    @property
    def validation_labels(self) -> Scores:
        """The labels and patients of the validation samples, with zero logits."""
        return create_label_scores(self.validation)

    def load_pixels(self, samples: Sequence[Sample], size: int) -> Pixels:
        """Decode crops, as image, row, column, channel.

        Args:
            samples: Samples of this site.
            size: The side length of the result, in pixels.
        """
        return self.cache.load_pixels([sample.crop.digest for sample in samples], size)

    def write_table(self, path: Path) -> None:
        """Write a CSV file with a row for every sample and every exclusion.

        Args:
            path: The file to write.
        """
        sample_rows = [
            (sample.entry, OK, split_name, sample.group)
            for split_name, samples in self.samples_by_split.items()
            for sample in samples
        ]
        exclusion_rows = [(entry, entry.problem, None, None) for entry in self.exclusions]
        rows = sorted([*sample_rows, *exclusion_rows], key=lambda row: row[0].file)
        write_csv(
            path,
            ["file", "label", "patient", "status", "split", "group"],
            ((str(entry.file), entry.label, entry.patient, *cells) for entry, *cells in rows),
        )


def exclude_samples(samples: Iterable[Sample], reason: Excluded) -> list[Entry]:
    """Return the entries of the samples, marked as excluded.

    Args:
        samples: The samples to exclude.
        reason: The new value of `Entry.problem`.
    """
    return [replace(sample.entry, problem=reason) for sample in samples]
