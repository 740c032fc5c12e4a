"""The parallel map."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from glaucofed_client.imaging.parallel import map_in_parallel


@pytest.fixture
def torch_thread_count():
    original_count = torch.get_num_threads()
    torch.set_num_threads(3)
    yield 3
    torch.set_num_threads(original_count)


def test_prefetch_is_bounded():
    items = iter(range(1000))
    results = map_in_parallel(str, items)
    assert next(results) == "0"
    results.close()
    assert next(items) < 40


def test_torch_thread_count_is_restored(torch_thread_count):
    results = map_in_parallel(lambda _: torch.get_num_threads(), range(1000))
    assert (next(results), torch.get_num_threads()) == (1, torch_thread_count)
    results.close()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == torch_thread_count
