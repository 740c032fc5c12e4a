"""Data directories of synthetic sites."""

import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from glaucofed_client.labels.layout import SITE_FILE
from glaucofed_common.core.enums import Label
from glaucofed_common.core.progress import SILENT, Progress
from glaucofed_common.core.storage import write_atomically, write_csv
from glaucofed_simulations.synthetic.eyes import Camera, draw_eye


@dataclass(frozen=True, kw_only=True)
class SyntheticSite:
    """The specification of a synthetic site. Equal specifications generate identical files.

    Args:
        name: The name of the site's directory, which also seeds the generator.
        patient_count: The number of patients, each with one or two images.
        prevalence: The fraction of patients with glaucoma.
        camera: The imaging properties.
        layout: "sheet" writes a label sheet. The others write class directories: "named directories" with patient
            ids in the file names, and "anonymous directories" with one image for each patient and no ids.
    """

    name: str
    patient_count: int
    prevalence: float = 0.5
    camera: Camera = field(default_factory=Camera)
    layout: Literal["sheet", "named directories", "anonymous directories"] = "sheet"

    def write_files(self, data_directory: Path, progress: Progress = SILENT) -> Path:
        """Write the site's directory unless it is complete, and return its path.

        `site.toml` is written last, and marks the directory as complete.

        Args:
            data_directory: The parent of the site's directory.
            progress: Receives progress updates.
        """
        directory = data_directory / self.name
        if (directory / SITE_FILE).exists():
            return directory
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        rows = []
        for index in progress.track(f"{self.name}: drawing synthetic eyes", range(self.patient_count)):
            label = Label.from_bool(index < self.prevalence * self.patient_count)
            patient_id = f"P{index:04}"
            eye_count = 1 if self.layout == "anonymous directories" else rng.integers(1, 3)
            for laterality in ("OD", "OS")[:eye_count]:
                path = directory / ("images" if self.layout == "sheet" else label) / f"{patient_id}_{laterality}.jpg"
                path.parent.mkdir(parents=True, exist_ok=True)
                eye = draw_eye(rng, self.camera, glaucoma=label == Label.GLAUCOMA)
                Image.fromarray(eye.pixels).save(path, quality=92)
                rows.append((path.name, patient_id, label))
        if self.layout == "sheet":
            write_csv(directory / "labels.csv", ["image", "patient", "label"], rows)
        pattern_setting = "patient_pattern = '^(P\\d+)_'\n" if self.layout == "named directories" else ""
        write_atomically(directory / SITE_FILE, f"synthetic = true\n{pattern_setting}")
        return directory
