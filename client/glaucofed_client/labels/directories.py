"""Derive labels from the names of the directories that contain the images."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path, PurePosixPath

from glaucofed_client.labels.entries import Entry
from glaucofed_client.labels.layout import EXCLUDE, Layout, propose_settings
from glaucofed_client.labels.terms import contradicts_label, describes_glaucoma, parse_eye, parse_split, split_words
from glaucofed_common.core.enums import Label
from glaucofed_common.core.errors import GlaucofedError, format_list

_MAX_CLASS_DIRECTORIES = 5  # more subdirectories are patients or dates
_NEUTRAL_WORD = re.compile(
    r"(image|img|photo|photograph|patient|subject|case|visit|batch|part|set|fold|eye)s?|fundus|data|jpe?g|png|dicom"
)
_MAX_ID_PREFIX_LENGTH = 3


@dataclass(frozen=True)
class DirectoryLabels:
    """The result of `label_by_directory`."""

    entries: list[Entry]
    uses_codes: bool  # names such as 0 and 1 were read as labels, although they can also number parts of an archive
    error: GlaucofedError | None  # to raise unless a label sheet gives the labels


def label_by_directory(directory: Path, entries: Sequence[Entry], layout: Layout) -> DirectoryLabels:
    """Label each entry by its innermost class directory.

    A directory that contains a directory of the other class is named after the study, and labels nothing. Codes such
    as 0 and 1 count only where no directory is named normal and no sibling could be a patient's.

    Args:
        directory: The site's data directory.
        entries: The files to label.
        layout: Gives the label values.
    """
    parse_label = cache(layout.labels.parse_label)
    children: dict[PurePosixPath, set[str]] = defaultdict(set)
    for parent in {entry.file.parent for entry in entries if entry.is_image}:
        for path in (parent, *parent.parents)[:-1]:
            children[path.parent].add(path.name)
    paths = {parent / name for parent, names in children.items() for name in names}
    labels = {path: label for path in paths if (label := parse_label(path.name, allow_codes=False))}
    uses_codes = False
    if set(labels.values()) <= {Label.GLAUCOMA, EXCLUDE}:
        parents = {entry.file.parent for entry in entries if entry.is_image}
        if not labels and all(parse_label(parent.name) for parent in parents):
            codes = parents
        else:
            codes = {
                parent / name
                for parent, names in children.items()
                if labels.keys() & {parent, *parent.parents}
                for name in names
            }
            codes = {path for path in codes if all(map(parse_label, children[path.parent]))}
            if not set(Label) <= {parse_label(path.name) for path in codes}:
                codes = set()
        labels |= {path: label for path in codes if (label := parse_label(path.name))}
        uses_codes = bool(codes)
    containers = {
        parent for path, label in labels.items() for parent in path.parents if {labels.get(parent), label} == set(Label)
    }
    labels = {path: label for path, label in labels.items() if path not in containers}
    labelled_entries = [
        entry.assign_label(next(filter(None, map(labels.get, entry.file.parents)), None)) for entry in entries
    ]
    classes = {path: label for path, label in sorted(labels.items()) if label != EXCLUDE}
    inherited_labels = {
        path: label
        for path in sorted(paths - labels.keys() - containers)
        if (label := next(filter(None, map(labels.get, path.parents)), EXCLUDE)) != EXCLUDE
    }
    error = None
    if not (layout.patient_pattern and "/" in layout.patient_pattern.pattern):
        if len(set(classes.values())) == 1:
            error = _find_undeclared_classes(directory, {path: children[path] for path in classes}, layout)
        labelled_entries = _add_inheritance_notes(labelled_entries, inherited_labels)
    return DirectoryLabels(
        labelled_entries, uses_codes, error or _find_other_diagnoses(directory, inherited_labels, layout)
    )


def _find_other_diagnoses(
    directory: Path, inherited_labels: Mapping[PurePosixPath, str], layout: Layout
) -> GlaucofedError | None:
    paths = [path for path, label in inherited_labels.items() if contradicts_label(path.name, label)]
    if not paths:
        return None
    excluded_names = sorted({*layout.labels.exclude, *(path.name for path in paths)})
    return GlaucofedError(
        f"In {directory}, these subdirectories of a class directory name another diagnosis or an uncertain one:"
        + format_list(f"{str(path)!r} would be {inherited_labels[path]}" for path in paths)
        + "\nThe lines below exclude them. Move a name to glaucoma or normal to use it."
        + propose_settings(directory, layout, {"labels": {"exclude": excluded_names}})
    )


def _is_neutral_name(name: str) -> bool:
    """Return whether `name` is a date, an id such as `P001`, or words that are no diagnosis, with any numbers."""
    words = [
        word
        for word in split_words(name)
        if not (_NEUTRAL_WORD.fullmatch(word) or parse_split(word) or parse_eye(word))
    ]
    return not words or (any(map(str.isdigit, name)) and max(map(len, words)) <= _MAX_ID_PREFIX_LENGTH)


def _add_inheritance_notes(entries: list[Entry], inherited_labels: Mapping[PurePosixPath, str]) -> list[Entry]:
    """Warn about each unrecognized subdirectory, since no list of diagnoses is complete."""
    unknown_paths = [
        path
        for path, label in inherited_labels.items()
        if not (_is_neutral_name(path.name) or (label == Label.GLAUCOMA and describes_glaucoma(path.name)))
    ]
    sibling_counts = Counter(path.parent for path in unknown_paths)
    notes = {
        path: f"The directory {str(path)!r} inherits the label {inherited_labels[path]}. If it holds another "
        f"diagnosis, add {path.name!r} to exclude under [labels] in site.toml."
        for path in unknown_paths
        if sibling_counts[path.parent] <= _MAX_CLASS_DIRECTORIES
    }
    if not notes:
        return entries
    return [
        replace(entry, notes=(*entry.notes, *filter(None, map(notes.get, entry.file.parents))))
        if entry.label
        else entry
        for entry in entries
    ]


def _find_undeclared_classes(
    directory: Path, children: dict[PurePosixPath, set[str]], layout: Layout
) -> GlaucofedError | None:
    """In a site of one class, a few subdirectories of a class directory can be the real classes."""
    declared = (*layout.labels.glaucoma, *layout.labels.normal, *layout.labels.exclude)
    for path, names in children.items():
        unknown_names = sorted(name for name in names if not (parse_split(name) or parse_eye(name) or name in declared))
        if 1 < len(unknown_names) <= _MAX_CLASS_DIRECTORIES and path.name not in declared:
            label = str(layout.labels.parse_label(path.name))
            label_values = {key: list(values) for key, values in layout.labels}
            has_classes = any(map(layout.labels.parse_label, unknown_names))
            for name in unknown_names:
                default = EXCLUDE if has_classes or contradicts_label(name, label) else label
                label_values[layout.labels.parse_label(name) or default].append(name)
            return GlaucofedError(
                f"Every labelled image in {directory} would be {label}, because of the directory {str(path)!r}. Its "
                f"subdirectories {', '.join(map(repr, unknown_names))} could be the classes. "
                "Move each name to its class." + propose_settings(directory, layout, {"labels": label_values})
            )
    return None
