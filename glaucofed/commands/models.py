"""Commands that use a trained model."""

import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from glaucofed.api import models as api
from glaucofed.commands.options import DeviceOption, ImagePathsArgument, OutputTableOption
from glaucofed.commands.signals import exit_on_interrupt
from glaucofed.terminal import TerminalProgress
from glaucofed_common.core.enums import UNDEFINED
from glaucofed_common.settings.machine import Machine

if TYPE_CHECKING:
    from glaucofed_client.adaptation.calibration import CalibrationResult
    from glaucofed_client.adaptation.evaluation import Evaluation
    from glaucofed_client.adaptation.finetuning import FinetuningResult
    from glaucofed_common.statistics.estimates import Estimate

app = typer.Typer()

ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A model file, such as RUN/models/core.safetensors.")]
SiteArgument = Annotated[Path, Argument(metavar="SITE", help="One hospital's photographs and labels. It is only read.")]
OutputModelOption = Annotated[Path, Option("--out", metavar="MODEL", help="The model file to write.")]
StateOption = Annotated[
    Path | None,
    Option("--state", metavar="DIR", help="The directory for crops and training records; a client's --state."),
]


@app.command("predict")
def predict_images(
    model_path: ModelArgument,
    input_paths: ImagePathsArgument,
    output_path: OutputTableOption,
    heatmap_directory: Annotated[
        Path | None, Option("--heatmaps", metavar="DIR", help="Write each photograph here with its disc and heat map.")
    ] = None,
    device: DeviceOption = "auto",
) -> None:
    """Score photographs with a model file, offline. A score is not a diagnosis."""
    machine = Machine(device=device)
    with TerminalProgress() as terminal:
        rows = api.predict(
            model_path, input_paths, out=output_path, heatmaps=heatmap_directory, machine=machine, progress=terminal
        )
        terminal.show_statuses([row.status for row in rows], output_path)
        if heatmap_directory:
            terminal.note(f"The heat maps are in {heatmap_directory}. The table's heatmap column names each.")


@app.command("refer")
def refer_patients(
    model_path: ModelArgument,
    data_directory: Annotated[
        Path, Argument(metavar="SITE", help="A directory of photographs, which needs no labels. It is only read.")
    ],
    output_path: Annotated[
        Path, Option("--out", metavar="CSV", help="The table to write, with a row for each patient.")
    ],
    device: DeviceOption = "auto",
) -> None:
    """List every patient as refer, retake or no referral, the most urgent first. This is not a diagnosis."""
    with TerminalProgress() as terminal:
        rows = api.refer(model_path, data_directory, out=output_path, machine=Machine(device=device), progress=terminal)
        counts = Counter(row.recommendation for row in rows)
        terminal.note(f"Wrote {output_path}: {', '.join(f'{count} {action}' for action, count in counts.items())}")


@app.command("evaluate")
def evaluate_model(
    model_path: ModelArgument,
    data_directory: SiteArgument,
    other_model_paths: Annotated[
        list[Path] | None,
        Option("--unseen-by", metavar="MODEL", help="Exclude this model's patients too, to compare the two models."),
    ] = None,
    output_path: Annotated[
        Path | None,
        Option("--out", metavar="DIR", help="Write scores.csv and metrics.csv here, or NAME.csv and NAME-metrics.csv."),
    ] = None,
    state_path: StateOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Test a model on a hospital's labelled photographs, excluding the patients that trained or tuned it."""
    machine = _create_machine(device, state_path)
    with TerminalProgress() as terminal:
        evaluation = api.evaluate(
            model_path,
            data_directory,
            unseen_by=other_model_paths or (),
            out=output_path,
            machine=machine,
            progress=terminal,
        )
        terminal.note("\n".join(_describe_evaluation(evaluation, has_other_models=bool(other_model_paths))))


@app.command("finetune")
def finetune_model(
    model_path: ModelArgument,
    data_directory: SiteArgument,
    output_path: OutputModelOption,
    state_path: StateOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Adapt a model and its threshold to a hospital, holding out some patients for `evaluate`."""
    with (
        exit_on_interrupt("Stopped. No model was written. Run the same command to resume.", exit_code=130),
        TerminalProgress() as terminal,
    ):
        machine = _create_machine(device, state_path)
        result = api.finetune(model_path, data_directory, output_path, machine=machine, progress=terminal)
        terminal.note("\n".join(_describe_finetuning(result, output_path)))
        if result.test_count:
            terminal.note("To compare both models on the patients kept aside:")
            state_arguments = ["--state", state_path] if state_path else []
            for arguments in ([output_path, data_directory], [model_path, data_directory, "--unseen-by", output_path]):
                terminal.note(f"  {shlex.join(map(str, ['glaucofed', 'evaluate', *arguments, *state_arguments]))}")


@app.command("calibrate")
def calibrate_model(
    model_path: ModelArgument,
    data_directory: SiteArgument,
    output_path: OutputModelOption,
    sensitivity: Annotated[
        float | None, Option(help="The fraction of patients with glaucoma to refer. The default target is 0.9.")
    ] = None,
    specificity: Annotated[
        float | None, Option(help="Instead of --sensitivity: the fraction of the other patients not to refer.")
    ] = None,
    prevalence: Annotated[
        float | None, Option(help="The fraction of future patients with glaucoma. By default, that of SITE.")
    ] = None,
    state_path: StateOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Set a model's threshold on a hospital's labelled photographs, without training."""
    with TerminalProgress() as terminal:
        result = api.calibrate(
            model_path,
            data_directory,
            output_path,
            sensitivity=sensitivity,
            specificity=specificity,
            prevalence=prevalence,
            machine=_create_machine(device, state_path),
            progress=terminal,
        )
        terminal.note("\n".join(_describe_calibration(result, output_path, has_prevalence=prevalence is not None)))


@app.command("screen")
def serve_screen(
    model_path: ModelArgument,
    port: Annotated[int, Option(min=0, max=65535, help="The port on 127.0.0.1; 0 selects a free one.")] = 0,
    device: DeviceOption = "auto",
) -> None:
    """Serve a page on this machine that scores the photographs dropped on it, and stores none."""
    with exit_on_interrupt("The page is no longer served.", exit_code=0):
        api.screen(model_path, port=port, machine=Machine(device=device), progress=TerminalProgress())


@app.command("export")
def export_model(
    model_path: ModelArgument,
    output_path: Annotated[
        Path | None, Option("--out", metavar="FILE", help="By default, the model's name with .onnx.")
    ] = None,
) -> None:
    """Write a model as an ONNX file that computes probabilities from disc crops."""
    api.export(model_path, output_path, progress=TerminalProgress())


def _create_machine(device: str, state_path: Path | None) -> Machine:
    return Machine(device=device, cache=state_path, state=state_path) if state_path else Machine(device=device)


def _describe_evaluation(evaluation: "Evaluation", *, has_other_models: bool) -> Iterator[str]:
    yield (
        f"\nLeft out {evaluation.excluded_patient_count} patients ({evaluation.excluded_image_count} photographs) who "
        f"are known to have trained, tuned or calibrated {'one of the models' if has_other_models else 'the model'}."
    )
    yield (
        f"Tested on {evaluation.patient_count} patients ({len(evaluation.files)} photographs), "
        f"at a threshold of {evaluation.threshold:#.3g}. Intervals are 95%.\n"
    )
    for name, estimate in evaluation.metrics.items():
        if not name.startswith("patient_"):
            yield _format_estimate("AUC" if name == "auc" else name, estimate)
    yield from _format_counts(evaluation.confusion)
    yield "\nCalibration error is the mean probability minus the share with glaucoma."
    yield "\nBy patient, as `glaucofed refer` decides. A retake counts as not referred.\n"
    for name in ("patient_sensitivity", "patient_specificity"):
        yield _format_estimate(name, evaluation.metrics[name])
    yield from _format_counts(evaluation.patient_counts)


def _describe_calibration(result: "CalibrationResult", output_path: Path, *, has_prevalence: bool) -> Iterator[str]:
    target = result.target
    yield (
        f"\nWrote {output_path}. Its threshold of {result.card.operating_point.threshold:.3g} is set for a "
        f"{target.metric} of {target.value:g},\non {result.sensitivity.n} patients with glaucoma and "
        f"{result.specificity.n} without. Intervals are 95%.\n"
    )
    yield _format_estimate("patient sensitivity", result.sensitivity)
    yield _format_estimate("patient specificity", result.specificity)
    yield f"\nExpected for each 1,000 patients with gradable photographs, at a prevalence of {target.prevalence:.3g}:\n"
    for name, estimate in vars(result.workload).items():
        yield _format_estimate(name, estimate, decimals=(1, 1))
    if not has_prevalence:
        yield "\nThat is the prevalence among these patients. Give --prevalence for the patients whom you will screen."
    yield "\nThese patients set the threshold, so the figures can be optimistic, and `evaluate` leaves them out."


def _format_estimate(name: str, estimate: "Estimate | None", decimals: tuple[int, int] = (3, 2)) -> str:
    text = UNDEFINED
    if estimate:
        low, high = (f"{bound:.{decimals[1]}f}" for bound in (estimate.low, estimate.high))
        text = f"{estimate.value:6.{decimals[0]}f} ({low} to {high})"
    return f"{name.replace('_', ' '):31}{text}"


def _format_counts(counts: Mapping[str, int]) -> Iterator[str]:
    return (f"{name.replace('_', ' '):31}{count:6}" for name, count in counts.items())


def _describe_finetuning(result: "FinetuningResult", output_path: Path) -> Iterator[str]:
    yield (
        f"Wrote {output_path}. It trained on {result.training_count} photographs, and {result.test_count} are kept "
        "aside."
    )
    if not result.validation_count:
        yield "With too few patients to validate on, those that trained it also placed its threshold."
    elif best_round := result.card.provenance.round:
        yield f"{result.validation_count} others chose round {best_round} and the threshold."
    else:
        yield f"No round beat the first model on {result.validation_count} others, so only the calibration is new."
    yield from result.warnings
