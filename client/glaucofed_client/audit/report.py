"""Format an audit as text for the terminal."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from scipy.cluster.hierarchy import DisjointSet

from glaucofed_client.audit.audit import Audit
from glaucofed_client.audit.contact_sheet import MAX_TILE_COUNT
from glaucofed_client.audit.duplicates import DuplicateSet, DuplicateType
from glaucofed_client.audit.files import CONFIDENCE_THRESHOLD
from glaucofed_client.audit.notes import format_examples
from glaucofed_client.audit.shortcuts import Shortcut
from glaucofed_client.labels.entries import Excluded
from glaucofed_client.labels.layout import CORRECTIONS_FILE
from glaucofed_common.core.enums import OK
from glaucofed_common.core.errors import format_list

_DUPLICATE_HEADINGS = {
    DuplicateType.IDENTICAL: "Duplicates, with identical pixels",
    DuplicateType.COPY: "Near-duplicates, saved again or rescaled",
    DuplicateType.SAME_EYE: "Near-duplicates, second shots of one eye",
}
_MAX_ITEMS_PER_SET = 6


def format_audit_report(audit: Audit) -> str:
    """Return the text that `glaucofed check` prints.

    Args:
        audit: The result to format.
    """
    sections = {str(audit.data_directory): _format_counts(audit), "Excluded": _format_exclusions(audit)}
    for duplicate_type, heading in _DUPLICATE_HEADINGS.items():
        sets = [duplicate_set for duplicate_set in audit.duplicates if duplicate_set.duplicate_type == duplicate_type]
        if sets or duplicate_type == DuplicateType.IDENTICAL:
            sections[f"{heading}: {_format_count(len(sets), 'set')}"] = _format_duplicates(sets)
    sections |= {
        "Patient ids that duplicates join, and that stay in the same split": _format_linked_ids(audit.duplicates),
        "Uncertain discs": _format_uncertain_discs(audit),
        "Shortcuts: the AUC of each alone (95% interval)": _format_shortcuts(audit.shortcuts),
        "Also": iter(audit.notes),
    }
    return "\n\n".join(heading + format_list(list(lines) or ["none"]) for heading, lines in sections.items())


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _format_counts(audit: Audit) -> Iterator[str]:
    yield f"{_format_count(audit.image_counts.total, 'usable photograph')}: {audit.image_counts}".removesuffix(": ")
    if audit.patient_counts:
        yield f"{_format_count(audit.patient_counts.total, 'patient')}: {audit.patient_counts}"
    if audit.mixed_patient_count:
        yield f"{_format_count(audit.mixed_patient_count, 'patient')} with both labels, counted as glaucoma"
    for column, counts in audit.subgroups.items():
        yield f"by {column}: {', '.join(f'{value} {count}' for value, count in counts.items())}"


def _format_exclusions(audit: Audit) -> Iterator[str]:
    files_by_reason = defaultdict(list)
    for file in audit.files:
        if file.status != OK:
            files_by_reason[file.status].append(file)
    for reason, files in sorted(files_by_reason.items()):
        summary = f"{len(files)} {reason}"
        if label_counts := Counter(file.label for file in files if file.label):
            summary += f" ({', '.join(f'{count} {label}' for label, count in sorted(label_counts.items()))})"
        include_row = reason in (Excluded.MISSING, Excluded.CONFLICTING_ROWS, Excluded.NO_LABEL)
        names = (f"{file.file} ({file.sheet_row})" if include_row and file.sheet_row else file.file for file in files)
        yield f"{summary}: {format_examples(names)}"


def _format_duplicates(duplicate_sets: Sequence[DuplicateSet]) -> Iterator[str]:
    """List sets with conflicting labels or ids first. Omit same-eye sets that have one label and one patient id."""
    if duplicate_sets:
        label_conflict_count = sum(duplicate_set.has_label_conflict for duplicate_set in duplicate_sets)
        id_conflict_count = sum(len(duplicate_set.patient_ids) > 1 for duplicate_set in duplicate_sets)
        yield f"{label_conflict_count} with conflicting labels, {id_conflict_count} across patient ids"
    for duplicate_set in sorted(
        duplicate_sets, key=lambda item: (not item.has_label_conflict, len(item.patient_ids) < 2)
    ):
        has_conflict, patient_ids = duplicate_set.has_label_conflict, duplicate_set.patient_ids
        if duplicate_set.duplicate_type != DuplicateType.SAME_EYE or has_conflict or len(patient_ids) != 1:
            names = (f"{entry.file} ({entry.label})" if has_conflict else entry.file for entry in duplicate_set.entries)
            suffix = f"; patients {format_examples(patient_ids, _MAX_ITEMS_PER_SET)}" if len(patient_ids) > 1 else ""
            yield format_examples(names, _MAX_ITEMS_PER_SET) + suffix


def _format_linked_ids(duplicate_sets: Sequence[DuplicateSet]) -> Iterator[str]:
    id_lists = [duplicate_set.patient_ids for duplicate_set in duplicate_sets]
    components = DisjointSet(patient_id for patient_ids in id_lists for patient_id in patient_ids)
    for patient_ids in id_lists:
        for patient_id in patient_ids[1:]:
            components.merge(patient_ids[0], patient_id)
    for component in components.subsets():
        if len(component) > 1:
            yield format_examples(sorted(component, key=lambda name: (len(name), name)), _MAX_ITEMS_PER_SET)


def _format_uncertain_discs(audit: Audit) -> Iterator[str]:
    if files := audit.uncertain_files:
        usable_count = sum(file.status == OK for file in files)
        yield (
            f"{usable_count} used with a confidence under {CONFIDENCE_THRESHOLD}, "
            f"and {len(files) - usable_count} without a gradable disc"
        )
        suffix = f", which shows the first {MAX_TILE_COUNT}" if len(files) > MAX_TILE_COUNT else ""
        yield f"Look at {audit.contact_sheet}{suffix}"
        yield f"To correct one, put its file,x,y,diameter in {audit.data_directory / CORRECTIONS_FILE}"


def _format_shortcuts(shortcuts: Sequence[Shortcut]) -> Iterator[str]:
    for shortcut in shortcuts:
        auc, direction = shortcut.auc, "higher" if shortcut.higher_in_glaucoma else "lower"
        warning = f"  warning: {direction} in glaucoma" if shortcut.is_predictive else ""
        yield f"{shortcut.name:<10}  {auc.value:.2f} ({auc.low:.2f}-{auc.high:.2f}){warning}"
    if any(shortcut.is_predictive for shortcut in shortcuts):
        yield "The classes differ in more than their discs. A model can score well here and fail at another hospital."
