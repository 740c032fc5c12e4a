"""What the ratio and the mirror image add to the AUC of a leave-one-out run, against its networks' plain logits.

Usage: python -m benchmarks.fusion RUN DATA
"""

import sys
from pathlib import Path

import pandas as pd

import glaucofed
from benchmarks.accuracy import ORIGINAL_SITES, create_scores, format_estimate
from glaucofed_client.compute.device import select_device
from glaucofed_client.compute.executor import NetworkExecutor
from glaucofed_client.data.site import Site
from glaucofed_common.models.model_file import load_model
from glaucofed_common.statistics.comparisons import average_differences, compute_auc_difference


def compare_scores(run_directory: Path, site: Site):
    rows = pd.read_csv(run_directory / "sites" / site.name / "predictions.csv").query("arm == 'federated'")
    network, card = load_model(run_directory / f"models/without-{site.name}/core.safetensors")
    dataset = site.load_dataset(glaucofed.Study())
    digests = {str(sample.entry.file): sample.crop.digest for sample in dataset.samples}
    crops = dataset.cache.load_pixels([digests[file] for file in rows["file"]], card.preprocessing.input_size)
    logits = NetworkExecutor(network, select_device(site.machine)).predict_logits(crops, full_precision=True)
    rows = rows.assign(site=site.name)
    return compute_auc_difference(create_scores(rows), create_scores(rows.assign(logit=logits)))


def main(run_directory: Path, data_directory: Path) -> None:
    names = sorted(path.name for path in (run_directory / "sites").iterdir())
    differences = {
        name: compare_scores(run_directory, Site(name, data_directory / name, glaucofed.Machine())) for name in names
    }
    for label, sites in {"mean": names, "mean of the original five": ORIGINAL_SITES}.items():
        differences[label] = average_differences([differences[site] for site in sites])
    for name, difference in differences.items():
        print(f"{name}: {format_estimate(difference.to_estimate(), '+')}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
