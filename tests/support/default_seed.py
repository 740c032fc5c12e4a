"""A pytest plugin that fixes pytest-randomly's default seed, so that the test order is repeatable.

Pass `--randomly-seed=N` for another order. That option cannot be in `addopts`, where it would break `-p no:randomly`.
"""

import pytest

DEFAULT_SEED = 1


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.getoption("randomly_seed", None) == "default":
        config.option.randomly_seed = DEFAULT_SEED
