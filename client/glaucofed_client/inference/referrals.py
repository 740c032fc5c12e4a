"""The `refer` command: a recommendation for each patient of an unlabelled data directory."""

import re
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, fields, replace
from pathlib import Path, PurePosixPath
from typing import Any

from glaucofed_client.data.corrections import read_corrections
from glaucofed_client.datasets.catalog import detect_layout
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.inference.batches import map_crop_batches
from glaucofed_client.inference.predictor import Predictor, report_model_warnings
from glaucofed_client.inference.recommendations import (
    ImageResult,
    Recommendation,
    find_failed_eyes,
    group_by_patient,
    recommend_action,
)
from glaucofed_client.inference.tables import OutputTable
from glaucofed_client.labels.entries import Entry, Excluded
from glaucofed_client.labels.file_index import has_image_suffix
from glaucofed_client.labels.listing import list_absent_patients, list_unlabelled_entries
from glaucofed_client.labels.normalization import get_spelling_key, is_placeholder_id
from glaucofed_client.labels.patient_lists import identify_patients
from glaucofed_client.labels.terms import LEFT, RIGHT, parse_eye
from glaucofed_common.core.enums import Label
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.output_guards import check_outside_data
from glaucofed_common.core.progress import Progress
from glaucofed_common.settings.machine import Machine

_COLUMN_PREFIXES = {RIGHT: RIGHT, LEFT: LEFT, "": "unknown_eye"}
_DOCUMENT_SUFFIX = re.compile(r"(?i)\.(txt|md|rtf|docx?|odt|html?|xml|json|ya?ml|toml|ini|cfg|log|db|safetensors)")


@dataclass(frozen=True)
class Referral:
    """One patient's row. An eye has the probability and the ratio of its image with the highest probability."""

    patient: str
    recommendation: Recommendation
    probability: float | None
    right_probability: float | None
    right_vertical_cdr: float | None
    right_files: tuple[str, ...]
    left_probability: float | None
    left_vertical_cdr: float | None
    left_files: tuple[str, ...]
    unknown_eye_probability: float | None
    unknown_eye_vertical_cdr: float | None
    unknown_eye_files: tuple[str, ...]
    notes: tuple[str, ...]
    """Each file that has no score with the reason, each eye without an image, and each doubt about the patient."""


def refer_patients(
    model_path: Path, data_directory: Path, output_path: Path | None, machine: Machine, progress: Progress
) -> list[Referral]:
    """Return one row for each patient, the most urgent first.

    Args:
        model_path: The model file.
        data_directory: The site's images, with any sheet of patient ids and eyes. Labels are not read.
        output_path: The CSV file to write, if any.
        machine: Selects the device.
        progress: Receives the model's warnings, notes on the patient ids, and progress updates.

    Raises:
        GlaucofedError: If the model, a sheet or `site.toml` is invalid, there is no image, or `output_path` is inside
            `data_directory` or would overwrite another file.
    """
    if not data_directory.is_dir():
        raise GlaucofedError(f"There is no directory {data_directory}. Give the directory with the photographs.")
    if output_path:
        check_outside_data(output_path, [data_directory], "--out")
    table = OutputTable(output_path, [field.name for field in fields(Referral)])
    layout = detect_layout(data_directory)
    entries = list_unlabelled_entries(data_directory, layout)
    predictor = Predictor(model_path, machine)
    report_model_warnings(predictor.card, progress)
    results = list(_score_entries(predictor, data_directory, entries, progress))
    if not results:
        raise GlaucofedError(f"{data_directory} has no photographs. Give a directory that contains images.")
    if skipped_files := sorted({entry.file for entry in entries} - {result.entry.file for result in results}):
        progress.note(f"Skipped files that are not photographs: {len(skipped_files)}, such as {skipped_files[0]}.")
    patients = identify_patients([result.entry for result in results if not _is_contested(result.entry)])
    for note in dict.fromkeys((*sorted({note for entry in entries for note in entry.notes}), *patients.notes)):
        progress.note(note)
    results_by_patient = group_by_patient(_assign_patients(results, patients.names))
    known_ids = [*results_by_patient, *(i for entry in entries for i in (entry.patient, *entry.sheet_patients) if i)]
    results_by_patient |= {patient: [] for patient in list_absent_patients(data_directory, layout, known_ids)}
    referrals = sorted(
        (
            _create_referral(patient, patient_results, patients.patient_notes.get(patient, ()))
            for patient, patient_results in results_by_patient.items()
        ),
        key=lambda row: (list(Recommendation).index(row.recommendation), -(row.probability or 0), row.patient),
    )
    table.write_rows(referrals, progress)
    return referrals


def _score_entries(
    predictor: Predictor, data_directory: Path, entries: Sequence[Entry], progress: Progress
) -> Iterator[ImageResult]:
    """Yield a result without a patient for each image, and for each file that a sheet names but that is missing."""
    existing_entries = [entry for entry in entries if entry.problem != Excluded.MISSING]
    corrections = read_corrections(data_directory, (entry.file for entry in existing_entries))
    discs = {data_directory / file: disc for file, disc in corrections.items()}
    image_stems = {entry.file.with_suffix("") for entry in existing_entries if entry.is_image}
    paths = [data_directory / entry.file for entry in existing_entries]
    results = map_crop_batches(predictor.classify_crops, predictor.preprocessor, paths, predictor.device, discs)
    for entry, result in zip(progress.track("Scoring photographs", existing_entries), results, strict=True):
        if not isinstance(result, ImageRejection):
            _, (probability, decision, segmentation) = result
            yield ImageResult(entry, "", probability, decision, segmentation.vertical_cdr)
        elif result != ImageRejection.NOT_AN_IMAGE or _may_be_photograph(entry, image_stems):
            yield ImageResult(replace(entry, problem=result), "")
    for entry in entries:
        if entry.problem == Excluded.MISSING and not is_placeholder_id(str(entry.file)):
            yield ImageResult(entry, "")


def _may_be_photograph(entry: Entry, image_stems: Set[PurePosixPath]) -> bool:
    """Return False only for a sidecar of an image, and for a document that has neither a patient nor an eye."""
    if entry.is_image or entry.row:
        return True
    stem = entry.file.with_suffix("")
    if stem in image_stems or (has_image_suffix(stem.name) and stem.with_suffix("") in image_stems):
        return False
    is_unnumbered_pdf = entry.file.suffix.lower() == ".pdf" and not any(map(str.isdigit, str(stem)))
    is_document = is_unnumbered_pdf or not entry.file.suffix or _DOCUMENT_SUFFIX.fullmatch(entry.file.suffix)
    return bool(entry.patient or entry.file_eye or not is_document)


def _is_contested(entry: Entry) -> bool:
    """Return whether the rows that name the file have different patient cells."""
    return bool(entry.sheet_patients) and (
        not entry.patient or len(set(map(get_spelling_key, entry.sheet_patients))) > 1
    )


def _assign_patients(results: Sequence[ImageResult], names: Mapping[PurePosixPath, str]) -> Iterator[ImageResult]:
    """Yield each result with its patient, and a result that a sheet lists for several patients once for each.

    Such a result can refer each of these patients, but counts as a failed image if it is classified as normal.
    """
    names_by_key = {get_spelling_key(name): name for name in names.values()}
    for result in results:
        entry = result.entry
        if entry.file in names:
            yield replace(result, patient=names[entry.file])
            continue
        ids = {get_spelling_key(patient): patient for patient in entry.sheet_patients}
        is_unusable = len(ids) > 1 and result.decision == Label.NORMAL
        for key, patient in ids.items():
            name = names_by_key.setdefault(key, patient)
            yield ImageResult(entry, name) if is_unusable else replace(result, patient=name)


def _create_referral(patient: str, results: Sequence[ImageResult], patient_notes: Sequence[str]) -> Referral:
    eye_columns: dict[str, Any] = {}
    for eye, prefix in _COLUMN_PREFIXES.items():
        eye_results = [result for result in results if result.entry.eye == eye]
        worst = max((r for r in eye_results if r.decision), key=lambda r: r.probability or 0, default=None)
        eye_columns |= {
            f"{prefix}_probability": worst and worst.probability,
            f"{prefix}_vertical_cdr": worst and worst.vertical_cdr,
            f"{prefix}_files": tuple(str(result.entry.file) for result in eye_results),
        }
    return Referral(
        patient=patient,
        recommendation=recommend_action(results),
        probability=max((result.probability for result in results if result.probability is not None), default=None),
        notes=(*_generate_notes(results), *patient_notes),
        **eye_columns,
    )


def _generate_notes(results: Sequence[ImageResult]) -> Iterator[str]:
    failed_eyes = find_failed_eyes(results)
    for entry in (result.entry for result in results):
        if len(set(map(get_spelling_key, entry.sheet_patients))) > 1:
            yield f"{entry.file}: the sheet lists it for {' and '.join(map(repr, entry.sheet_patients))}"
        if entry.problem and not (entry.problem == Excluded.CONFLICTING_ROWS and entry.sheet_patients):
            needs_hint = isinstance(entry.problem, ImageRejection) and entry.eye in failed_eyes
            hint = ImageRejection(entry.problem).retake_hint if needs_hint else None
            yield f"{entry.file}: {entry.problem}" + f". {hint}" * bool(hint)
        if entry.eye_conflict:
            yield entry.eye_conflict
        for value in (value for value in entry.sheet_eyes if parse_eye(value) is None):
            yield f"{entry.file}: the sheet's eye {value!r} is unknown; list it under [eyes] in site.toml"
    eyes = {result.entry.eye for result in results if result.decision or result.is_failed_image}
    if "" not in eyes:
        yield from (f"no photograph of the {eye} eye" for eye in (RIGHT, LEFT) if eye not in eyes)
