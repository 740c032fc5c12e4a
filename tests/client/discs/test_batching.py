"""The localizer's batches for an accelerator match its plain path."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple

import numpy as np
import pytest
import torch

from glaucofed_client.discs.batching import BatchedNetwork
from glaucofed_client.discs.localizer import NetworkLocalizer
from glaucofed_client.discs.network import CellPredictions
from glaucofed_simulations.synthetic.eyes import Camera, draw_eye

CUDA = pytest.param("cuda:0", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"))


@pytest.mark.parametrize("device", ["cpu:0", CUDA])  # With an index, the CPU takes the path of an accelerator.
def test_batched_localizer_matches_plain_path(device):
    cameras = [Camera(), Camera(crops_to_disc=True), Camera(gamma=1.2)]
    images = [draw_eye(np.random.default_rng(seed), cameras[seed], glaucoma=False).pixels for seed in range(3)]
    localizer, plain_localizer = NetworkLocalizer(device=torch.device(device)), NetworkLocalizer()
    assert isinstance(localizer._network, BatchedNetwork)
    with ThreadPoolExecutor(3) as pool:
        for pixels, disc in zip(images, pool.map(localizer.locate_disc, images), strict=True):
            assert astuple(disc) == pytest.approx(astuple(plain_localizer.locate_disc(pixels)), abs=0.01)


def test_concurrent_calls_share_batches_of_one_shape():
    batch_sizes = []

    def run_network(views):
        batch_sizes.append(len(views))
        time.sleep(0.2)
        return CellPredictions(views, 2 * views, 3 * views)

    network = BatchedNetwork(run_network, torch.device("cpu"))
    with ThreadPoolExecutor(12) as pool:
        results = list(pool.map(network, torch.arange(48).split(4)))
    assert torch.cat([result.centres for result in results]).tolist() == list(range(0, 96, 2))
    assert set(batch_sizes) == {32}
    assert len(batch_sizes) < 12


def test_network_error_reaches_every_caller():
    def raise_error(_):
        raise RuntimeError("out of memory")

    network = BatchedNetwork(raise_error, torch.device("cpu"))
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(network, torch.zeros(4)) for _ in range(4)]
    assert [str(future.exception()) for future in futures] == ["out of memory"] * 4
