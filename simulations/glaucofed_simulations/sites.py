"""Discovery, loading and validation of the simulated sites in a data directory."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from glaucofed_client.data.roles import SiteRole
from glaucofed_client.data.site import Site, SiteDataset
from glaucofed_client.datasets.catalog import detect_layout
from glaucofed_client.federation.context import SiteContext
from glaucofed_client.imaging.discovery import is_ignored_name
from glaucofed_client.labels.entries import count_labels
from glaucofed_client.labels.layout import LabelValues, Layout
from glaucofed_client.labels.listing import list_entries
from glaucofed_client.labels.normalization import normalize_name
from glaucofed_client.labels.sheets.tables import SHEET_SUFFIXES
from glaucofed_client.labels.subgroups import SampleMetadata
from glaucofed_client.photographs.cache import CropCache
from glaucofed_common.core.enums import MEAN, MEAN_OF_EXTERNAL, MEAN_OF_LARGE, POOLED, Protocol
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.progress import SILENT, Progress
from glaucofed_common.settings.machine import Machine
from glaucofed_common.settings.site_selection import select_site_names
from glaucofed_common.settings.study import Study
from glaucofed_common.settings.trials import Trial, create_trials, get_shared_arms
from glaucofed_common.statistics.disclosure import DisclosureControl
from glaucofed_server.federation.secure_aggregation import validate_site_count
from glaucofed_server.runs.run_directory import RunDirectory

_RESERVED_SITE_NAMES = (MEAN, MEAN_OF_EXTERNAL, MEAN_OF_LARGE, POOLED)


@dataclass(frozen=True)
class SiteLoader:
    """All that another process needs to load a simulated site. It is picklable, and its paths are absolute."""

    site: Site
    layout: Layout
    study: Study
    run_directory: Path
    shared_digests: frozenset[str]
    expected_fingerprint: str | None
    role: SiteRole

    def load_context(self) -> SiteContext:
        """Load and split the site's data, with the same result as in `load_sites`."""
        return SiteContext.from_dataset(
            self.site.load_dataset(self.study, SILENT, layout=self.layout),
            self.study,
            self.run_directory,
            SILENT,
            shared_digests=self.shared_digests,
            expected_fingerprint=self.expected_fingerprint,
            role=self.role,
        )


def discover_sites(
    data_directory: Path, subgroups: Sequence[str], requested_sites: Collection[str] | None = None
) -> dict[Path, Layout]:
    """Return the layout of each site's directory, in order of name.

    The labels of every site are validated before any image is read, so one error lists the problems of all sites.

    Args:
        data_directory: Holds one directory for each site.
        subgroups: Column names to add to the `subgroups` of each site that has the column.
        requested_sites: The value of `Study.hospitals`.

    Raises:
        GlaucofedError: If there is no site, a site's name or labels are invalid, or no site has a requested column.
    """
    requested_names = set(map(normalize_name, subgroups))
    layouts, errors, all_columns = {}, [], set()
    site_names = select_site_names(requested_sites, [path.name for path in _list_site_directories(data_directory)])
    for directory in (data_directory / name for name in site_names):
        try:
            layouts[directory], columns = _read_layout(directory, requested_names)
            all_columns |= columns
        except GlaucofedError as error:
            errors.append(str(error) if str(directory) in str(error) else f"{directory}: {error}")
    if errors:
        if any(path.is_file() and path.suffix.lower() in SHEET_SUFFIXES for path in data_directory.iterdir()):
            errors.append(f"If {data_directory} is one hospital's directory, specify its parent directory.")
        raise GlaucofedError("\n".join(errors))
    if missing_names := [name for name in subgroups if normalize_name(name) not in map(normalize_name, all_columns)]:
        raise GlaucofedError(
            f"No hospital has the column {missing_names[0]!r}. The columns are: {', '.join(sorted(all_columns))}."
        )
    return layouts


def validate_test_only_names(test_only_names: Collection[str], site_names: Collection[str]) -> None:
    """Check the values of `--test-only`.

    Args:
        test_only_names: The requested test-only sites.
        site_names: The study's sites.

    Raises:
        GlaucofedError: If a name is not in `site_names`, or no site is left to train.
    """
    if unknown_names := [name for name in test_only_names if name not in site_names]:
        raise GlaucofedError(f"--test-only is {unknown_names[0]!r}. Choose from: {', '.join(site_names)}.")
    if set(site_names) <= set(test_only_names):
        raise GlaucofedError(
            "--test-only names every hospital, so none is left to train. To test a model, use `glaucofed evaluate`."
        )


def load_sites(
    layouts: Mapping[Path, Layout],
    roles: Mapping[str, SiteRole],
    study: Study,
    run_directory: RunDirectory,
    machine: Machine,
    progress: Progress,
) -> tuple[list[SiteContext], list[SiteLoader]]:
    """Preprocess and split the data of every site.

    Args:
        layouts: The result of `discover_sites`.
        roles: Each site's role, by name.
        study: The study's settings.
        run_directory: If it has a manifest, each site reproduces the split that the run began with.
        machine: The device, cache and state settings.
        progress: Receives notes and progress updates.

    Returns:
        The sites, and for each a loader that loads the same site in another process.

    Raises:
        GlaucofedError: If a site has no usable image, its split column is invalid, or the state directory has no
            record of the initial model's patients at a site that trained it.
    """
    sites = [Site(directory.name, directory, machine) for directory in layouts]
    cache = sites[0].open_cache(study)
    datasets = [site.load_dataset(study, progress, layout=layouts[site.data_directory], cache=cache) for site in sites]
    all_shared_digests = find_shared_digests(datasets, cache)
    fingerprints = run_directory.load_manifest().data if run_directory.manifest_path.exists() else {}
    # Another process has its own working directory and its own GPU indices.
    remote_machine = machine.model_copy(
        update={
            "cache": machine.cache.resolve(),
            "state": machine.state.resolve(),
            "device": "cpu" if machine.device == "cpu" else "auto",
        }
    )
    contexts, loaders = [], []
    for site, dataset in zip(sites, datasets, strict=True):
        directory, fingerprint = run_directory.get_site_directory(site.name), fingerprints.get(site.name)
        shared_digests = frozenset(sample.crop.digest for sample in dataset.all_samples) & all_shared_digests
        if shared_digests:
            progress.note(
                f"{site.name}: {len(shared_digests)} photographs are at another hospital too, and are never tested."
            )
        contexts.append(
            SiteContext.from_dataset(
                dataset,
                study,
                directory,
                progress,
                shared_digests=shared_digests,
                expected_fingerprint=fingerprint,
                role=roles[site.name],
            )
        )
        remote_site = Site(site.name, site.data_directory.resolve(), remote_machine)
        loaders.append(
            SiteLoader(
                remote_site, dataset.layout, study, directory.resolve(), shared_digests, fingerprint, roles[site.name]
            )
        )
    return contexts, loaders


def find_shared_digests(datasets: Sequence[SiteDataset], cache: CropCache) -> set[str]:
    """Return the digests of the images that several sites have, including re-encoded copies.

    Args:
        datasets: Every site's dataset.
        cache: The crop cache that holds all their images.
    """
    site_indices = defaultdict(set)
    for index, dataset in enumerate(datasets):
        for sample in dataset.all_samples:
            site_indices[sample.crop.digest].add(index)
    shared_digests = {digest for digest, indices in site_indices.items() if len(indices) > 1}
    if len(datasets) > 1:
        for pair in cache.find_duplicate_pairs(list(site_indices)):
            if pair.is_copy and site_indices[pair.first] != site_indices[pair.second]:
                shared_digests |= {pair.first, pair.second}
    return shared_digests


def plan_trials(sites: Sequence[SiteContext], study: Study, progress: Progress) -> tuple[Trial, ...]:
    """Return the study's trials, after checking that each has enough data.

    Args:
        sites: Every site.
        study: The study's settings.
        progress: Receives a summary of each site's data.

    Raises:
        GlaucofedError: If a fold has no test patient, a site has no training patient, the training set lacks a class,
            there are too few sites for secure aggregation, or a test-only site has no shared model to test.
    """
    test_only_names = [site.name for site in sites if site.role.is_test_only]
    if test_only_names and not get_shared_arms(study):
        raise GlaucofedError("A test-only hospital tests shared models, but arms has only local. Add another arm.")
    if study.protocol == Protocol.TRANSFER and study.core_hospital in test_only_names:
        raise GlaucofedError(f"core_hospital is {study.core_hospital!r}, which is test-only. Choose another.")
    sites_by_size = sorted(sites, key=lambda site: (site.role.is_test_only, -len(site.partition)))
    trials = create_trials(study, [site.name for site in sites_by_size])
    for site in sites:
        if site.role.is_test_only:
            progress.note(f"{site.name}: {len(site.partition.list_test_samples())} photographs, test only")
            continue
        description = site.create_description(trials[0], DisclosureControl(1))
        progress.note(description.format_summary(include_splits=len(trials) == 1))
    if any(site.role.prior_model for site in sites) and not any(site.partition.list_test_samples() for site in sites):
        raise GlaucofedError(
            "The initial model has seen every patient that this study would test. Add new patients, or a hospital "
            "that it has not seen."
        )
    for trial in trials:
        _validate_trial(sites, study, trial)
    return trials


def _list_site_directories(data_directory: Path) -> list[Path]:
    if not data_directory.is_dir():
        raise GlaucofedError(
            f"There is no directory {data_directory}. Specify a directory that holds one directory for each hospital."
        )
    directories = sorted(path for path in data_directory.iterdir() if path.is_dir() and not is_ignored_name(path.name))
    if not directories or any(LabelValues().parse_label(path.name, allow_codes=False) for path in directories):
        raise GlaucofedError(
            f"{data_directory} must hold one directory for each hospital. If it is one hospital's directory, specify "
            "its parent directory."
        )
    return directories


def _read_layout(directory: Path, requested_names: set[str]) -> tuple[Layout, set[str]]:
    """Return the layout, with the requested subgroup columns added, and the names of all metadata columns."""
    if directory.name in _RESERVED_SITE_NAMES or not directory.name.isprintable():
        raise GlaucofedError(
            f"Rename the directory {directory.name!r}: a hospital cannot have that name. It must be printable, and "
            f"none of {', '.join(_RESERVED_SITE_NAMES)}."
        )
    layout = detect_layout(directory)
    entries = [entry for entry in list_entries(directory, layout) if not entry.problem]
    columns = {name for entry in entries for name in entry.details}
    requested_columns = [name for name in sorted(columns) if normalize_name(name) in requested_names]
    layout = layout.model_copy(update={"subgroups": (*layout.subgroups, *requested_columns)})
    SampleMetadata.from_entries(entries, layout)  # validates the subgroup and reader columns
    return layout, columns


def _validate_trial(sites: Sequence[SiteContext], study: Study, trial: Trial) -> None:
    if trial.fold and not any(site.score_store.get_test_samples([trial]) for site in sites):
        raise GlaucofedError(f"No hospital has enough patients in a class for {study.folds} folds. Lower `folds`.")
    splits = [site.get_split(trial) for site in sites if site.name != trial.unseen and not site.role.is_test_only]
    validate_site_count(study, 1 if trial.core else len(splits))
    if empty_site_names := [split.site_name for split in splits if not split.train]:
        raise GlaucofedError(
            f"{', '.join(empty_site_names)}: too few patients to leave any for training in this protocol. "
            "Add patients or, if the label sheet has a split column, mark some as train."
        )
    training_splits = [split for split in splits if trial.core in (None, split.site_name)]
    counts = count_labels(sample.entry for split in training_splits for sample in split.train)
    if not (counts.glaucoma and counts.normal):
        raise GlaucofedError(
            f"Training needs both classes, and {trial.name or trial.core or 'the study'} has {counts.glaucoma} "
            f"glaucoma and {counts.normal} normal photographs. Check the exclusions above, and the labels."
        )
