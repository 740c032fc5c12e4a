"""Validation AUC of the core model under each strategy and backbone. No test patient is scored.

Usage: python -m benchmarks.recipes DATA WORK [NAME...]
"""

import sys
from pathlib import Path

from benchmarks.training import record_validation_curve

RECIPES = {
    **{name: {"federation": {"strategy": name}} for name in ("fedavg", "fedprox", "fedadam", "fedbn")},
    "dinov2": {"backbone": "dinov2_small"},
}

if __name__ == "__main__":
    data_directory, work_directory, *names = sys.argv[1:]
    for name in names or RECIPES:
        aucs = [
            auc for _, auc in record_validation_curve(Path(data_directory), Path(work_directory, name), **RECIPES[name])
        ]
        print(f"{name}: best {max(aucs):.3f}; by round {' '.join(f'{auc:.3f}' for auc in aucs)}", flush=True)
