"""Imported once by the fork server of `ForkedProcess`, so that each command does not spend seconds on imports."""

import importlib
import os

# These are read at import time, so a forked process cannot change them.
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}

for module_name in (
    "glaucofed.cli",
    "glaucofed_client.runtime.node",
    "glaucofed_client.runtime.preflight",
    "glaucofed_server.reporting.shared_summary",
    "glaucofed_server.runtime.deployed_study",
    "glaucofed_server.runtime.server",
    "support.processes",
    "torch._dynamo",  # The first optimizer imports it.
):
    importlib.import_module(module_name)
