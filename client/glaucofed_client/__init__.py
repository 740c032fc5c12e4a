"""The code that runs at a site. No other package opens an image."""

import glaucofed_common  # noqa: F401 (disables Flower's telemetry before any module here imports Flower)
