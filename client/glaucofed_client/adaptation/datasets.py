"""Load a site's dataset with the preprocessing of a model file."""

from pathlib import Path

from glaucofed_client.data.site import Site, SiteDataset
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.output_guards import check_outside_data
from glaucofed_common.core.progress import Progress
from glaucofed_common.models.card import ModelCard
from glaucofed_common.settings.machine import Machine
from glaucofed_common.settings.study import Study


def create_model_study(card: ModelCard) -> Study:
    """Return the default settings for a model's backbone, with the model's preprocessing.

    Args:
        card: The model's card.
    """
    preprocessing = card.preprocessing
    return Study(
        backbone=card.backbone,
        input_size=preprocessing.input_size,
        crop_diameters=preprocessing.crop_diameters,
        localizer=preprocessing.localizer,
        pretrained=card.provenance.pretrained,
        scoring=card.get_scoring(),
    )


def load_model_dataset(data_directory: Path, card: ModelCard, machine: Machine, progress: Progress) -> SiteDataset:
    """Load the dataset of a site that is named after its data directory.

    Args:
        data_directory: The site's labelled images.
        card: The card of the model whose preprocessing applies.
        machine: The cache and state directories.
        progress: Receives the progress of cropping, and notes on the dataset.

    Raises:
        GlaucofedError: If `data_directory` is not a directory, contains the cache or state directory, has invalid
            labels, or has no usable image.
    """
    if not data_directory.is_dir():
        raise GlaucofedError(
            f"There is no directory {data_directory}. Give the directory with one hospital's labelled photographs."
        )
    check_outside_data(machine.state, [data_directory], "--state or GLAUCOFED_STATE")
    check_outside_data(machine.cache, [data_directory], "--state or GLAUCOFED_CACHE")
    site_name = data_directory.resolve().name.encode(errors="replace").decode()
    dataset = Site(site_name, data_directory, machine).load_dataset(create_model_study(card), progress)
    if dataset.exclusions:
        progress.note(f"Excluded files: {len(dataset.exclusions)}. `glaucofed check` gives the reasons.")
    if not dataset.has_patient_ids:
        progress.note("Without patient ids, each eye counts as a patient. That can overestimate performance.")
    return dataset
