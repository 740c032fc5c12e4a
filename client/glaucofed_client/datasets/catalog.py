"""Look up public datasets by name, or by the files in a directory."""

from collections.abc import Sequence
from pathlib import Path

from glaucofed_client.datasets.acrima import ACRIMA
from glaucofed_client.datasets.dataset import Dataset
from glaucofed_client.datasets.dr_hagis import DR_HAGIS
from glaucofed_client.datasets.drions import DRIONS
from glaucofed_client.datasets.drishti import DRISHTI
from glaucofed_client.datasets.hrf import HRF
from glaucofed_client.datasets.hygd import HYGD
from glaucofed_client.datasets.kim import KIM
from glaucofed_client.datasets.origa import ORIGA
from glaucofed_client.datasets.papila import PAPILA
from glaucofed_client.datasets.rim_one import RIM_ONE_DL, RIM_ONE_R2
from glaucofed_client.datasets.sjchoi86 import SJCHOI86
from glaucofed_client.imaging.discovery import list_files
from glaucofed_client.labels.layout import Layout
from glaucofed_client.labels.normalization import normalize_name
from glaucofed_common.core.errors import GlaucofedError

DATASETS = (ACRIMA, DRISHTI, HRF, HYGD, KIM, PAPILA, RIM_ONE_R2, RIM_ONE_DL, SJCHOI86, ORIGA, DR_HAGIS, DRIONS)


def detect_layout(directory: Path) -> Layout:
    """Return the layout of the first matching public dataset, or the default layout, overridden by `site.toml`.

    Args:
        directory: A site's data directory.

    Raises:
        GlaucofedError: If its `site.toml` is unreadable or invalid.
    """
    files = [path.relative_to(directory).as_posix() for path in list_files(directory)]
    layouts = (layout for dataset in DATASETS if (layout := dataset.match_layout(directory, files)))
    return next(layouts, Layout()).apply_site_file(directory)


def select_datasets(names: Sequence[str]) -> list[Dataset]:
    """Return the named datasets, each once.

    Args:
        names: Dataset names. Case and punctuation are ignored.

    Raises:
        GlaucofedError: If a name is unknown.
    """
    datasets = {normalize_name(dataset.name): dataset for dataset in DATASETS}
    if unknown_names := [name for name in names if normalize_name(name) not in datasets]:
        choices = ", ".join(dataset.name for dataset in DATASETS)
        raise GlaucofedError(f"There is no dataset {', '.join(map(repr, unknown_names))}. Choose from: {choices}.")
    return [datasets[name] for name in dict.fromkeys(map(normalize_name, names))]
