"""The single path from an image file to a crop, for the crop cache, `predict` and `screen`."""

from collections.abc import Generator, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from io import BytesIO
from pathlib import Path

import torch

from glaucofed_client.discs.disc import Disc, FixedLocalizer, Localizer
from glaucofed_client.discs.localizer import CPU, NetworkLocalizer
from glaucofed_client.discs.methods import FINDERS
from glaucofed_client.imaging.errors import ImageRejection
from glaucofed_client.imaging.parallel import map_in_parallel
from glaucofed_client.photographs.crops import Crop, make_crop
from glaucofed_common.core.enums import LocalizerMethod


@dataclass(frozen=True)
class Preprocessor:
    """Decodes, localizes, crops and measures images with fixed settings.

    Args:
        crop_diameters: The side length of a crop, in disc diameters.
        method: The disc localizer.
        identify: Whether to compute each crop's `digest` and `signature`. Prediction needs neither.
        keep_ungradable: Whether an ungradable image gives a crop with a `defect`, instead of a rejection.
        device: Runs the default localizer. The other localizers run on the CPU.
    """

    crop_diameters: float
    method: LocalizerMethod
    identify: bool = field(default=True, kw_only=True)
    keep_ungradable: bool = field(default=False, kw_only=True)
    device: torch.device = field(default=CPU, kw_only=True)

    @cached_property
    def localizer(self) -> Localizer:
        """The localizer of `method`. Its weights are loaded on first use."""
        return (
            NetworkLocalizer(device=self.device) if self.method == LocalizerMethod.NETWORK else FINDERS[self.method]()
        )

    def process_image(self, source: Path | BytesIO, disc: Disc | None = None) -> Crop:
        """Crop one image in the calling thread.

        Args:
            source: The path of an image file, or the file's content.
            disc: A corrected disc, to use instead of the localizer's.

        Raises:
            ImageRejectedError: If the file cannot be decoded, shows no disc, is ungradable, or does not contain `disc`.
        """
        return self._make_crop(source, self._select_localizer(disc))

    def process_images(
        self, paths: Iterable[Path], discs: Mapping[Path, Disc] | None = None
    ) -> Generator[Crop | ImageRejection, None, None]:
        """Yield a crop or a rejection for each path, in order. Threads process a bounded number of images ahead.

        Args:
            paths: The image files.
            discs: Corrected discs by path, to use instead of the localizer's.

        Raises:
            GlaucofedError: If memory runs out.
        """
        # The caller's thread evaluates this generator, so the workers do not race to load the localizer.
        jobs = ((path, self._select_localizer(discs.get(path) if discs else None)) for path in paths)
        return map_in_parallel(lambda job: self._make_crop(*job), jobs)

    def _select_localizer(self, disc: Disc | None) -> Localizer:
        return FixedLocalizer(disc) if disc else self.localizer

    def _make_crop(self, source: Path | BytesIO, localizer: Localizer) -> Crop:
        return make_crop(
            source, localizer, self.crop_diameters, identify=self.identify, keep_ungradable=self.keep_ungradable
        )
