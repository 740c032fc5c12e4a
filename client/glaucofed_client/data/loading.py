"""Convert the files of a data directory to samples, grouped so that no patient or duplicate can cross a split."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from glaucofed_client.data.corrections import is_correction, read_corrections
from glaucofed_client.data.samples import Sample, find_connected_digests
from glaucofed_client.discs.disc import Disc
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.labels.entries import Entry, Excluded
from glaucofed_client.labels.layout import Layout
from glaucofed_client.labels.listing import list_entries
from glaucofed_client.photographs.cache import CachedCrop, CropCache
from glaucofed_client.photographs.similarity import DuplicatePair
from glaucofed_common.core.progress import Progress


def load_samples(
    data_directory: Path, layout: Layout, cache: CropCache, progress: Progress
) -> tuple[list[Sample], list[Entry]]:
    """Read the labels and crop each labelled image.

    Args:
        data_directory: The site's data directory.
        layout: How labels and patient ids are read.
        cache: The cache that makes and stores the crops.
        progress: Receives the progress of cropping.

    Returns:
        The ungrouped samples, including the ungradable ones, and the excluded entries. Samples are sorted by digest,
        so that renaming a file does not change their order.

    Raises:
        GlaucofedError: If the labels or the disc corrections are invalid.
    """
    entries = list_entries(data_directory, layout)
    exclusions = [entry for entry in entries if entry.problem]
    labelled_entries = [entry for entry in entries if not entry.problem]
    existing_files = (entry.file for entry in entries if entry.problem != Excluded.MISSING)
    corrections = read_corrections(data_directory, existing_files)
    crops = _prepare_crops(data_directory, [entry.file for entry in labelled_entries], corrections, cache, progress)
    samples = []
    for entry, crop in zip(labelled_entries, crops, strict=True):
        if isinstance(crop, CachedCrop):
            samples.append(Sample(entry, crop))
        else:
            exclusions.append(replace(entry, problem=crop))
    return sorted(samples, key=lambda sample: sample.crop.digest), exclusions


def group_samples(samples: Sequence[Sample], duplicate_pairs: Iterable[DuplicatePair]) -> list[Sample]:
    """Return the samples with `Sample.group` set.

    Args:
        samples: All samples of one site.
        duplicate_pairs: The pairs of their images that show one eye.
    """
    edges = [(pair.first, pair.second) for pair in duplicate_pairs]
    first_digest_by_patient: dict[str, str] = {}
    for sample in samples:
        if sample.entry.patient:
            edges.append((first_digest_by_patient.setdefault(sample.keys[0], sample.crop.digest), sample.crop.digest))
    groups = find_connected_digests(samples, edges)
    return [replace(sample, group=groups[sample.crop.digest]) for sample in samples]


def find_conflicting_digests(samples: Sequence[Sample], duplicate_pairs: Iterable[DuplicatePair]) -> set[str]:
    """Return the digests of the images whose copies have opposite labels.

    Args:
        samples: All samples of one site.
        duplicate_pairs: The pairs of their images that show one eye. Only copies of one image count.
    """
    components = find_connected_digests(
        samples, [(pair.first, pair.second) for pair in duplicate_pairs if pair.is_copy]
    )
    labels_by_component = defaultdict(set)
    for sample in samples:
        labels_by_component[components[sample.crop.digest]].add(sample.entry.label)
    return {digest for digest, component in components.items() if len(labels_by_component[component]) > 1}


def _prepare_crops(
    data_directory: Path,
    files: Sequence[PurePosixPath],
    corrections: Mapping[PurePosixPath, Disc],
    cache: CropCache,
    progress: Progress,
) -> list[CachedCrop | ImageRejection]:
    """Crop each file at the predicted disc, and again at the corrected disc where that differs."""
    paths, site_name = [data_directory / file for file in files], data_directory.name
    predicted_crops = cache.prepare_crops(paths, progress, f"{site_name}: finding discs", keep_ungradable=True)
    crops = dict(zip(paths, predicted_crops, strict=True))
    corrected_discs = {
        path: disc
        for file, (path, crop) in zip(files, crops.items(), strict=True)
        if (disc := corrections.get(file)) and (isinstance(crop, ImageRejection) or is_correction(disc, crop.disc))
    }
    description = f"{site_name}: using corrected discs"
    corrected_crops = cache.prepare_crops(
        list(corrected_discs), progress, description, corrected_discs, keep_ungradable=True
    )
    return list((crops | dict(zip(corrected_discs, corrected_crops, strict=True))).values())
