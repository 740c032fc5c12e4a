"""The gain from fine-tuning on 20, 50 and 100 labelled photographs at a site that took no part in training.

Usage: python -m benchmarks.finetuning RUN DATA [SPLIT]

RUN is a leave-one-out study. Whole patients are sampled from each site's training split, and each sample contains
the smaller ones. Every model is tested on the site's SPLIT: `test`, or `validation` while selecting settings.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from glaucofed_client.adaptation.datasets import create_model_study, load_model_dataset
from glaucofed_client.adaptation.evaluation import compute_performance
from glaucofed_client.adaptation.finetuning import ParentModel
from glaucofed_client.data.exposure import compute_exposure
from glaucofed_client.data.samples import Sample
from glaucofed_client.inference.predictor import Predictor
from glaucofed_common.core.enums import SplitName
from glaucofed_common.core.progress import SILENT
from glaucofed_common.settings.machine import Machine
from glaucofed_common.settings.trials import Trial

SITE_NAMES = ("acrima", "kim", "hygd")
SAMPLE_COUNTS = (20, 50, 100)


def shuffle_patients(samples: Sequence[Sample]) -> list[Sample]:
    """Order patients at random, with the classes interleaved so that any prefix has about the site's prevalence."""
    rng, ranks = np.random.default_rng(0), {}
    positive_groups = {sample.group for sample in samples if sample.is_positive}
    for groups in (positive_groups, {sample.group for sample in samples} - positive_groups):
        ranks |= {group: (index + 0.5) / len(groups) for index, group in enumerate(rng.permutation(sorted(groups)))}
    return sorted(samples, key=lambda sample: (ranks[sample.group], sample.group))


def print_site_rows(core_path: Path, data_directory: Path, split_name: SplitName, work_directory: Path) -> None:
    parent, machine = ParentModel.from_file(core_path), Machine(state=work_directory)
    dataset = load_model_dataset(data_directory, parent.card, machine, SILENT)
    split = dataset.create_split(create_model_study(parent.card), Trial())
    labelled, held_out = shuffle_patients(split.train), split.samples_by_split[split_name]
    for count in (0, *SAMPLE_COUNTS):
        model_path = work_directory / "finetuned.safetensors" if count else core_path
        if count:
            parent.finetune_weights(dataset, labelled[:count], (), model_path, compute_exposure(parent.card, dataset))
        metrics = compute_performance(Predictor(model_path, machine), dataset, held_out).get_metrics()
        estimates = (metrics[name] for name in ("auc", "sensitivity", "specificity"))
        cells = (f"{cell.value:.3f} ({cell.low:.2f}-{cell.high:.2f})" if cell else "undefined" for cell in estimates)
        print(f"| {data_directory.name} | {count} | {len(held_out)} | {' | '.join(cells)} |", flush=True)


def main(run_directory: str, data_directory: str, split_name: str = SplitName.TEST) -> None:
    print(f"| Hospital | Labelled | Held out ({split_name}) | AUC | Sensitivity | Specificity |\n{'|---' * 6}|")
    for name in SITE_NAMES:
        core_path = Path(run_directory) / "models" / Trial(unseen=name).name / "core.safetensors"
        with TemporaryDirectory() as work_directory:
            print_site_rows(core_path, Path(data_directory) / name, SplitName(split_name), Path(work_directory))


if __name__ == "__main__":
    main(*sys.argv[1:])
