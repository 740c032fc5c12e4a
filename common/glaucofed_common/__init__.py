"""The settings, models, statistics and messages that sites and the server share."""

import os
from importlib.metadata import version

VERSION = version("glaucofed")

# Flower and the model hub read these when first imported, so they are set before any module can import them.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

# By default, idle OpenMP threads busy-wait, which slows training many times over when another process shares the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# The hub's HTTP client passes these timeouts to epoll as 32-bit milliseconds, which overflow at about 24 days.
_MAX_HUB_TIMEOUT_SECONDS = 24 * 60 * 60
for _variable in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    if int(os.environ.get(_variable) or 0) > _MAX_HUB_TIMEOUT_SECONDS:
        os.environ[_variable] = str(_MAX_HUB_TIMEOUT_SECONDS)
