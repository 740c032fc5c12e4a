"""Result rows, paired comparisons and diagnostics, computed from a run's summary."""
