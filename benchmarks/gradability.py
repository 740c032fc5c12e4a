"""The rates at which photographs are rejected as ungradable, with 95% intervals over patients.

Usage: python -m benchmarks.gradability DATA QUALITY [--tuning]

DATA contains the hospitals, and QUALITY is DeepDRiD with a labels.csv of file, patient, overall_quality and clarity.
The thresholds were chosen on patients with an even number. The others are reported, unless --tuning is given.
"""

import csv
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from glaucofed import Machine, Study
from glaucofed_client.data.samples import Sample
from glaucofed_client.data.site import Site
from glaucofed_client.imaging.errors import ImageRejectedError, ImageRejection
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.imaging.reader import read_pixels
from glaucofed_client.photographs.preprocessor import Preprocessor
from glaucofed_common.core.enums import Label
from glaucofed_common.core.progress import SILENT
from glaucofed_common.statistics.estimates import compute_proportion
from glaucofed_simulations.synthetic.damage import DAMAGES, create_phone_picture, resize_eye
from glaucofed_simulations.synthetic.eyes import Eye

_DAMAGED_COUNT_PER_CLASS = 3  # at each hospital
_MAX_DAMAGED_SIZE = 1000
_MAX_DISC_FRACTION_OF_FIELD = 0.25


class Outcome(NamedTuple):
    """The result for one photograph, and a row of the table that counts it."""

    row: str
    patient: str
    rejection: ImageRejection | None


def assess_site(directory: Path, parity: int) -> Iterator[Outcome]:
    """Assess a hospital's photographs as they are, and damaged copies of some gradable ones."""
    dataset = Site(directory.name, directory, Machine()).load_dataset(Study())
    samples = [sample for sample in dataset.all_samples if sample.group % 2 == parity]
    results = [(sample.entry, str(sample.group), sample.crop.defect) for sample in samples]
    # A file without a disc has no patient number. It counts in both halves, which overstates the rate.
    results += [
        (entry, str(entry.file), entry.problem)
        for entry in dataset.file_exclusions
        if isinstance(entry.problem, ImageRejection) and entry.problem.is_ungradable
    ]
    for entry, patient, rejection in results:
        for row in (f"{directory.name}, {entry.label}", directory.name, f"all hospitals, {entry.label}"):
            yield Outcome(row, f"{directory.name} {patient}", rejection)
    for label in Label:
        patients = {
            sample.group: sample for sample in samples if sample.entry.label == label and not sample.crop.defect
        }
        yield from _assess_damaged_copies(directory, list(patients.values())[:_DAMAGED_COUNT_PER_CLASS])


def assess_graded_images(directory: Path, parity: int) -> Iterator[Outcome]:
    """Assess DeepDRiD's photographs. Their grades describe the whole retina, and not the disc."""
    with (directory / "labels.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if int(row["patient"]) % 2 == parity]
    cache = Site(directory.name, directory, Machine()).open_cache(Study())
    for row, result in zip(rows, cache.prepare_crops([directory / row["file"] for row in rows], SILENT), strict=True):
        clarity, is_good = int(row["clarity"]), row["overall_quality"] == "1"
        memberships = {f"clarity {clarity:2}": True, "good": is_good, "good, clarity 8 or 10": is_good and clarity >= 8}
        for name in filter(memberships.get, memberships):
            yield Outcome(f"graded, {name}", row["patient"], result if isinstance(result, ImageRejection) else None)


def format_table(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """Yield a Markdown table with a line for each value of `Outcome.row`."""
    outcomes_by_row = defaultdict(list)
    for outcome in outcomes:
        outcomes_by_row[outcome.row].append(outcome)
    yield "| Photographs | Rejected | 95% interval | Reasons |\n|---|---|---|---|"
    for row, members in sorted(outcomes_by_row.items()):
        reasons = Counter(member.rejection.name.lower() for member in members if member.rejection)
        _, patient_indices = np.unique([member.patient for member in members], return_inverse=True)
        rate = compute_proportion(
            np.array([bool(member.rejection) for member in members]), patient_indices
        ).to_estimate()
        assert rate
        yield (
            f"| {row} | {reasons.total()} of {len(members)} | {rate.value:.1%} ({rate.low:.1%}-{rate.high:.1%}) | "
            f"{', '.join(f'{reason} {count}' for reason, count in reasons.most_common())} |"
        )


def _assess_damaged_copies(directory: Path, samples: Sequence[Sample]) -> Iterator[Outcome]:
    preprocessor = Preprocessor(Study().crop_diameters, Study().localizer, identify=False)
    for sample in samples:
        disc, patient = sample.crop.disc, f"{directory.name} {sample.group}"
        eye = Eye(read_pixels(directory / sample.entry.file), disc.x, disc.y, disc.diameter)
        eye = resize_eye(eye, min(1, _MAX_DAMAGED_SIZE / max(eye.pixels.shape)))
        for name, apply_damage in DAMAGES.items():
            rejection = _assess_pixels(preprocessor, apply_damage(eye))
            for row in (f"damaged, {name}", "damaged", f"damaged {sample.entry.label}"):
                yield Outcome(row, patient, rejection)
        if eye.diameter < _MAX_DISC_FRACTION_OF_FIELD * max(eye.pixels.shape):
            yield Outcome("phone pictures", patient, _assess_pixels(preprocessor, create_phone_picture(eye).pixels))


def _assess_pixels(preprocessor: Preprocessor, pixels: Pixels) -> ImageRejection | None:
    Image.fromarray(pixels).save(content := BytesIO(), "JPEG", quality=90)
    try:
        preprocessor.process_image(content)
    except ImageRejectedError as error:
        return error.reason
    return None


if __name__ == "__main__":
    parity = 0 if "--tuning" in sys.argv else 1
    directories = sorted(path for path in Path(sys.argv[1]).iterdir() if path.is_dir())
    outcomes = [outcome for directory in directories for outcome in assess_site(directory, parity)]
    print(*format_table([*outcomes, *assess_graded_images(Path(sys.argv[2]), parity)]), sep="\n")
