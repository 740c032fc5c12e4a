"""The coordinator: rounds, aggregation, run directories and reports. No module in this package reads an image."""

import glaucofed_common  # noqa: F401 (disables Flower's telemetry before any module of this package imports Flower)
