"""What one faulty hospital costs the others: the change in their mean AUC, against the mean of sound updates.

Usage: python -m benchmarks.robustness DATA WORK. Finished runs in WORK are reused.
"""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import typer

import glaucofed
from benchmarks.accuracy import LARGE_SITES, format_estimate
from glaucofed_client.data.site import Site
from glaucofed_client.training.local_rounds import LocalRounds
from glaucofed_common.core.enums import Arm, Label, SplitName
from glaucofed_common.core.progress import SILENT
from glaucofed_common.core.schema import merge_nested
from glaucofed_common.models.card import RunContext
from glaucofed_common.models.model_file import read_weights
from glaucofed_common.settings.trials import Trial
from glaucofed_common.statistics.auc import estimate_auc
from glaucofed_common.statistics.comparisons import average_differences, compute_auc_difference
from glaucofed_common.statistics.estimates import average_estimates
from glaucofed_server.runs.run_directory import RunDirectory
from glaucofed_simulations.sites import discover_sites, load_sites

SMALL_SETTINGS = {
    "backbone": "efficientnet_b3_trunk",
    "input_size": 64,
    "training": {"frozen_share": 0.7, "learning_rate": 1e-3},
    "federation": {"rounds": 6},
}


class Fault(StrEnum):
    NONE = "none"
    SCALED = "scaled"
    REVERSED = "reversed"


def inject_fault(fault: Fault, site_name: str) -> AbstractContextManager:
    """Make one simulated site send 100 times its update, or reverse all its labels."""
    compute_update, load_dataset = LocalRounds.compute_update, Site.load_dataset

    def compute_scaled_update(local_rounds, *arguments):
        return compute_update(local_rounds, *arguments) * (100 if local_rounds.split.site_name == site_name else 1)

    def reverse_label(sample):
        label = Label.NORMAL if sample.is_positive else Label.GLAUCOMA
        return replace(sample, entry=replace(sample.entry, label=label))

    def load_reversed_dataset(site, *arguments, **options):
        dataset = load_dataset(site, *arguments, **options)
        return (
            replace(dataset, samples=list(map(reverse_label, dataset.samples))) if site.name == site_name else dataset
        )

    if fault == Fault.SCALED:
        return patch.object(LocalRounds, "compute_update", compute_scaled_update)
    return patch.object(Site, "load_dataset", load_reversed_dataset) if fault == Fault.REVERSED else nullcontext()


def main(
    data_directory: Annotated[Path, typer.Argument(metavar="DATA")],
    work_directory: Annotated[Path, typer.Argument(metavar="WORK")],
    faulty_site: str = "kim",
    aggregators: Annotated[list[str] | None, typer.Option("--aggregator", help="By default, all three.")] = None,
    faults: Annotated[list[Fault] | None, typer.Option("--fault", help="By default, all three.")] = None,
    split: Annotated[SplitName, typer.Option(help="The patients to score.")] = SplitName.VALIDATION,
    small: Annotated[bool, typer.Option(help="Use SMALL_SETTINGS instead of the default recipe.")] = True,
):
    settings = merge_nested(SMALL_SETTINGS if small else {}, {"arms": ["federated"], "matrix": False})
    context = RunContext(run="0" * 16, study=glaucofed.Study(**settings))
    machine = glaucofed.Machine(state=work_directory / "state")
    layouts = discover_sites(data_directory, ())
    sites, _ = load_sites(layouts, context.study, RunDirectory(work_directory), machine, SILENT)

    def score_sound_sites(aggregator: str, fault: Fault):
        name = aggregator if fault == Fault.NONE else f"{aggregator}-{fault}-{faulty_site}"
        run_directory = RunDirectory(work_directory / name)
        if not (model_path := run_directory.get_model_path(Trial(), Arm.FEDERATED)).exists():
            study = glaucofed.Study(**merge_nested(settings, {"federation": {"aggregator": aggregator}}))
            with inject_fault(fault, faulty_site):
                run_machine = glaucofed.Machine(state=work_directory / f"state-{name}")
                glaucofed.simulate(data_directory, run_directory.path, study=study, machine=run_machine)
        weights, scores = read_weights(model_path)[0], {}
        for site in sites:
            if site.name != faulty_site:
                site_split = site.get_split(Trial())
                scores[site.name] = site.get_trainer(context).predict_scores(
                    weights, site_split, site_split.samples_by_split[split], full_precision=True
                )
        return scores

    baseline = score_sound_sites("mean", Fault.NONE)
    print(f"| Aggregator | Fault at {faulty_site} | Mean {split} AUC | Change | Change at the large hospitals |")
    for fault in faults or Fault:
        for aggregator in aggregators or ("trimmed_mean", "median", "mean"):
            scores = baseline if (aggregator, fault) == ("mean", Fault.NONE) else score_sound_sites(aggregator, fault)
            auc = average_estimates([estimate_auc(site_scores) for site_scores in scores.values()])
            differences = {name: compute_auc_difference(scores[name], baseline[name]) for name in scores}
            changes = (
                format_estimate(average_differences([differences[name] for name in names]).to_estimate(), "+")
                for names in (differences, sorted(differences.keys() & LARGE_SITES))
            )
            print("", aggregator, fault, format_estimate(auc), *changes, "", sep=" | ", flush=True)


if __name__ == "__main__":
    typer.run(main)
