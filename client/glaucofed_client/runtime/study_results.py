"""The models and reports that a site keeps from a finished study."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from glaucofed_client.evaluation.score_store import REPORT_FILE
from glaucofed_common.core.enums import Arm
from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.core.storage import write_atomically
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.models.model_file import save_model
from glaucofed_common.models.weights import assign_weights, flatten_weights
from glaucofed_common.settings.study import Study
from glaucofed_common.wire.delivery import StoreModel, StoreReport
from glaucofed_common.wire.replies import Failure, RejectedError

type ReportRenderer = Callable[[str, str], str]
"""Validates a summary's JSON against a run id, and returns the report's HTML."""

_STUDY_REPORT_FILE = "study-report.html"
_MAX_CARD_LENGTH = 1_000_000
_LABELS_BY_FILE = {
    f"{Arm.CORE}.safetensors": "Core model",
    f"{Arm.FINETUNED}.safetensors": "This hospital's fine-tuned model",
    f"{Arm.LOCAL}.safetensors": "This hospital's local model",
    _STUDY_REPORT_FILE: "The study's report",
    REPORT_FILE: "This hospital's report",
}


@dataclass(frozen=True)
class StudyResults:
    """Stores what the server delivers. A stored file is never replaced, so a later request cannot withdraw it.

    Attributes:
        run_directory: The site's directory for a run that it has joined.
        study: The settings with which it joined.
    """

    run_directory: Path
    study: Study

    def store_model(self, request: StoreModel) -> None:
        """Write the core model into the directory of the request's trial.

        Args:
            request: Holds the flat weights and the card.

        Raises:
            RejectedError: If the site has no such trial, or the card or the weights do not match the study.
        """
        card, weights, study = request.card, request.array, self.study
        directory = self.run_directory / request.context.trial.name
        if not (study.core_arm and directory.is_dir()):
            raise RejectedError(Failure.BAD_REQUEST, f"The study trained no core model for {str(directory)!r}.")
        actual = card.provenance.run, card.provenance.arm, card.backbone, card.preprocessing.input_size
        expected = request.context.run, study.core_arm, study.backbone, study.input_size
        if actual != expected or len(card.model_dump_json()) > _MAX_CARD_LENGTH:
            raise RejectedError(
                Failure.BAD_REQUEST,
                f"The core model's card must have at most {_MAX_CARD_LENGTH:,} characters, and this run, arm, backbone "
                f"and input size: {', '.join(map(str, expected))}.",
            )
        model = Classifier(study.backbone, study.input_size)
        shape = flatten_weights(model).shape
        if weights.dtype != np.float32 or weights.shape != shape or not np.isfinite(weights).all():
            raise RejectedError(Failure.BAD_REQUEST, f"The core model must be {shape[0]:,} finite float32 values.")
        if not (path := directory / f"{Arm.CORE}.safetensors").exists():
            assign_weights(model, weights)
            save_model(path, model, card)

    def store_report(self, request: StoreReport, render_report: ReportRenderer) -> None:
        """Render the study's report, and write it.

        Args:
            request: Holds the summary.
            render_report: The installed renderer.

        Raises:
            RejectedError: If the renderer rejects the summary.
        """
        if (path := self.run_directory / _STUDY_REPORT_FILE).exists():
            return
        try:
            html = render_report(request.summary_json, request.context.run)
        except GlaucofedError as error:
            raise RejectedError(Failure.BAD_REQUEST, str(error)) from error
        write_atomically(path, html)

    def format_paths(self) -> str:
        """Return a line for each model and report. A trial's model is listed only if there is no final one."""
        return "\n".join(
            f"  {label}: {path}"
            for name, label in _LABELS_BY_FILE.items()
            for path in list(self.run_directory.glob(name)) or sorted(self.run_directory.glob(f"*/{name}"))
        )
