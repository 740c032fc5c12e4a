"""The checks that `finetune` and `calibrate` share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from glaucofed_client.data.samples import Sample, create_label_scores
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.output_guards import check_outside_data, check_overwrite
from glaucofed_common.models.model_file import read_card

_MIN_PATIENTS_PER_CLASS = 3


def validate_model_output(
    output_path: Path, model_path: Path, data_directory: Path, command: Literal["finetune", "calibrate"]
) -> None:
    """Check that writing `output_path` replaces at most an earlier output of the same command.

    Args:
        output_path: The model file to write.
        model_path: The parent model's file.
        data_directory: The site's labelled images.
        command: The command that writes the file.

    Raises:
        GlaucofedError: If `output_path` is inside `data_directory`, is `model_path`, or is any other file.
    """

    def is_replaceable(path: Path) -> bool:
        card = read_card(path)
        return card.adaptation is not None and (card.calibration_target is not None) == (command == "calibrate")

    check_outside_data(output_path, [data_directory], "--out")
    if output_path.exists() and model_path.exists() and output_path.samefile(model_path):
        raise GlaucofedError(f"{output_path} is the input model, which is never replaced. Choose another --out.")
    check_overwrite(output_path, f"a model file that {command} wrote", is_replaceable)


def validate_class_sizes(samples: Sequence[Sample], task: str, condition: str) -> None:
    """Check that each class has `_MIN_PATIENTS_PER_CLASS` patients.

    Args:
        samples: The samples that the task may use.
        task: The subject of the error message.
        condition: Describes which of the site's patients are in `samples`.

    Raises:
        GlaucofedError: If a class has fewer patients.
    """
    positive_count, negative_count = create_label_scores(samples).count_patients_by_class()
    if min(positive_count, negative_count) < _MIN_PATIENTS_PER_CLASS:
        raise GlaucofedError(
            f"{task} needs at least {_MIN_PATIENTS_PER_CLASS} patients with glaucoma and {_MIN_PATIENTS_PER_CLASS} "
            f"without, {condition}. There are {positive_count} and {negative_count}. Add labelled photographs."
        )
