"""A k-fold or leave-one-out run's figures, with and without the patients on whom the recipe was selected.

Usage: python -m benchmarks.accuracy RUN HOLDOUT_RUN
"""

import sys
from pathlib import Path

import pandas as pd

from glaucofed_common.statistics.auc import estimate_auc
from glaucofed_common.statistics.comparisons import average_differences, compute_auc_difference
from glaucofed_common.statistics.estimates import average_estimates, compute_proportion
from glaucofed_common.statistics.scores import Scores

LARGE_SITES = ("acrima", "hygd", "kim")
ORIGINAL_SITES = (*LARGE_SITES, "drishti", "hrf")


def create_scores(rows: pd.DataFrame) -> Scores:
    patient_indices = pd.factorize(rows["site"] + rows["group"].astype(str))[0]
    return Scores(rows["logit"].to_numpy(), (rows["label"] == "glaucoma").to_numpy(), patient_indices)


def format_estimate(estimate, sign="") -> str:
    return f"{estimate.value:{sign}.3f} ({estimate.low:{sign}.3f} to {estimate.high:{sign}.3f})"


def estimate_recall(rows: pd.DataFrame, label: str):
    rows = rows[rows["label"] == label]
    return compute_proportion((rows["decision"] == label).to_numpy(), rows["group"].to_numpy()).to_estimate()


def print_metrics(table: pd.DataFrame) -> None:
    arms = {arm: dict(list(rows.groupby("site"))) for arm, rows in table.groupby("arm")}
    for arm, sites in arms.items():
        metrics = {
            "AUC": {site: estimate_auc(create_scores(rows)) for site, rows in sites.items()},
            "sensitivity": {site: estimate_recall(rows, "glaucoma") for site, rows in sites.items()},
            "specificity": {site: estimate_recall(rows, "normal") for site, rows in sites.items()},
        }
        for estimates in metrics.values():
            original_estimates = [estimates[site] for site in ORIGINAL_SITES]
            estimates["mean"] = average_estimates(list(estimates.values()))
            estimates["mean of the original five"] = average_estimates(original_estimates)
        print(f"{arm}: pooled AUC {format_estimate(estimate_auc(create_scores(pd.concat(sites))))}")
        for site in metrics["AUC"]:
            print(f"  {site}: " + ", ".join(f"{name} {format_estimate(row[site])}" for name, row in metrics.items()))
    for arm, baseline in (("federated", "centralized"), ("finetuned", "local")):
        if {arm, baseline} <= arms.keys():
            differences = {
                site: compute_auc_difference(create_scores(rows), create_scores(arms[baseline][site]))
                for site, rows in arms[arm].items()
            }
            differences |= {
                f"mean of {name}": average_differences([differences[site] for site in sites])
                for name, sites in (("all", differences), ("large", LARGE_SITES))
            }
            print(f"{arm} minus {baseline}:")
            for name, difference in differences.items():
                print(f"  {name}: {format_estimate(difference.to_estimate(), '+')}")


def main(run_directory: Path, holdout_directory: Path) -> None:
    """`holdout_directory` is a run of the default protocol and seed, whose splits.csv lists the validation images."""
    tables = []
    for directory in sorted((run_directory / "sites").iterdir()):
        splits = pd.read_csv(holdout_directory / "sites" / directory.name / "splits.csv").query("split == 'validation'")
        rows = pd.read_csv(directory / "predictions.csv")
        tables.append(rows.assign(site=directory.name, is_validation=rows["file"].isin(splits["file"])))
    table = pd.concat(tables)
    print("All patients")
    print_metrics(table)
    print("\nWithout the holdout's validation patients")
    print_metrics(table[~table["is_validation"]])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
