"""Options and arguments that several commands share. An option without an explicit name takes its parameter's."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from glaucofed_common.core.enums import LocalizerMethod, Preset, Protocol

RunDirectoryOption = Annotated[Path, Option("--out", metavar="RUN", help="The run directory.")]
OutputTableOption = Annotated[
    Path, Option("--out", metavar="CSV", help="The table to write, with a row for every file.")
]
ImagePathsArgument = Annotated[
    list[Path], Argument(metavar="PHOTO_OR_FOLDER...", help="Directories are searched recursively.")
]
MethodOption = Annotated[LocalizerMethod, Option(help="The disc localization method.")]
DeviceOption = Annotated[str, Option(help="auto, cpu, mps, cuda or cuda:N.")]
StudyOption = Annotated[
    Path | None, Option("--study", metavar="FILE", help="A TOML file of settings; options override it.")
]
PresetOption = Annotated[Preset | None, Option(help="standard (the default) suits a CPU, and full a GPU.")]
BackboneOption = Annotated[
    str | None, Option(help="efficientnet_b3 (default), dinov2_small, xception... or a timm model.")
]
RoundsOption = Annotated[int | None, Option("--rounds", help="The number of federated rounds.")]
WeightsOption = Annotated[
    Path | None, Option("--weights", metavar="FILE", help="Pretrained weights to use instead of a download.")
]
InitialModelOption = Annotated[
    Path | None,
    Option(
        "--initial-model", metavar="MODEL", help="Start every arm from this model, and test no patient that it saw."
    ),
]
TensorBoardOption = Annotated[bool, Option("--tensorboard", help="Also write each round's metrics for TensorBoard.")]
ProtocolOption = Annotated[Protocol | None, Option(help="How patients are held out. A deployment has no transfer.")]
FoldsOption = Annotated[int | None, Option("--folds", help="The number of folds. Implies --protocol kfold.")]
SeedsOption = Annotated[str | None, Option("--seed", metavar="N,...", help="Several seeds repeat the study.")]
NameOption = Annotated[str | None, Option("--name", help="The study's name, which the hospitals and the report show.")]
HospitalsOption = Annotated[
    list[str] | None, Option("--hospital", metavar="NAME", help="Include only these hospitals; repeatable.")
]


def convert_protocol_options(protocol: Protocol | None, fold_count: int | None, seeds: str | None) -> dict[str, Any]:
    """Return the study settings for three options. The value of an absent option is None.

    Args:
        protocol: The value of `--protocol`.
        fold_count: The value of `--folds`.
        seeds: The value of `--seed`.
    """
    return {
        "protocol": protocol or (Protocol.KFOLD if fold_count else None),
        "folds": fold_count,
        "seed": seeds.split(",") if seeds and "," in seeds else seeds,
    }
