"""A site's data under the default preprocessing, in the test's own cache and state directories."""

import glaucofed
from glaucofed_client.data.site import Site
from glaucofed_client.photographs.cache import CropCache
from glaucofed_common.settings.trials import Trial


def open_crop_cache():
    study = glaucofed.Study()
    return CropCache(glaucofed.Machine().cache, study.crop_diameters, study.localizer)


def create_split(directory, seed=0):
    study = glaucofed.Study(seed=seed)
    return Site(directory.name, directory, glaucofed.Machine()).load_dataset(study).create_split(study, Trial())
