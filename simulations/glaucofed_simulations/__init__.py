"""Studies in which one machine simulates every site."""

import glaucofed_common  # noqa: F401 (disables Flower's telemetry before any module here imports Flower)
