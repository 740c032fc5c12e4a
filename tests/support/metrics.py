"""A run's metrics as CSV and as TensorBoard's own reader sees them."""

import pandas as pd
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer


def read_metrics_table(run_directory):
    return pd.read_csv(run_directory / "metrics.csv").set_index(["arm", "site", "round"])


def read_scalars(run_directory):
    """Return the (step, value) pairs of each series, by TensorBoard run and tag."""
    multiplexer = EventMultiplexer(purge_orphaned_data=False).AddRunsFromDirectory(str(run_directory / "tensorboard"))
    return {
        (run, tag): [(event.step, event.value) for event in multiplexer.Scalars(run, tag)]
        for run, tags in multiplexer.Reload().Runs().items()
        for tag in tags["scalars"]
    }
