"""The forward pass from crops to features and logits, using the fastest implementation for the device."""

from collections.abc import Hashable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from glaucofed_client.compute.device import Device
from glaucofed_client.compute.graphs import TensorFunction, capture_graph
from glaucofed_client.imaging.pixels import Pixels
from glaucofed_client.imaging.transforms import convert_to_tensor, normalize_images
from glaucofed_common.models.classifier import Classifier
from glaucofed_common.models.weights import get_batch_norm_layers
from glaucofed_common.statistics.scores import Floats

INFERENCE_BATCH_SIZE = 16
_MAX_CACHE_BYTES = 200_000_000


class NetworkExecutor:
    """Runs a network on a device.

    Args:
        network: The network, with its frozen parameters already marked. It is moved to `device`.
        device: The device and precision of the forward pass.
        live_layer_names: The backbone's BatchNorm layers that update their running statistics in training mode.
    """

    def __init__(self, network: Classifier, device: Device, live_layer_names: tuple[str, ...] = ()) -> None:
        self.network, self.device = device.move_network(network), device
        self._live_layers = {network.backbone.get_submodule(name) for name in live_layer_names}
        self._frozen_layers, self._remaining_layers = nn.Sequential(), network.backbone
        if device.torch_device.type == "cpu":
            # Importing Numba takes 0.3 s, and a GPU does not need it.
            from glaucofed_client.compute.cpu.backbones import optimize_backbone

            self._frozen_layers, self._remaining_layers = optimize_backbone(network.backbone, self._live_layers)
        self._frozen_weights = torch.empty(0)
        self._activation_cache: dict[Hashable, Tensor] = {}
        self._graphs: dict[Hashable, TensorFunction] = {}
        self.set_mode(is_training=False)

    def set_mode(self, *, is_training: bool) -> None:
        """Set training or evaluation mode, and clear the activation cache if the frozen weights have changed.

        This must be called after the network's weights are replaced.

        Args:
            is_training: Whether dropout and the live BatchNorm layers are in training mode.
        """
        frozen_tensors = self._frozen_layers.state_dict().values()
        frozen_weights = torch.cat([torch.empty(0), *(tensor.flatten() for tensor in frozen_tensors)])
        if not frozen_weights.equal(self._frozen_weights):
            self._frozen_weights, self._activation_cache = frozen_weights, {}
        self.network.train(is_training)
        self._remaining_layers.train(is_training)
        for layer in get_batch_norm_layers(self.network).values():
            layer.train(is_training and layer in self._live_layers)

    def compute_features(self, images: Tensor, *, full_precision: bool = False) -> Tensor:
        """Return the backbone's pooled features as float32.

        Args:
            images: Values from 0 to 1 on the device, as image, channel, row, column.
            full_precision: Whether to compute in float32.
        """
        with (self.device.with_full_precision() if full_precision else self.device).autocast():
            features: Tensor = self._remaining_layers(self._frozen_layers(normalize_images(images)))
        return features.float()

    def predict_logits(self, crops: Pixels, *, full_precision: bool) -> Floats:
        """Return one logit for each crop, on the host.

        Args:
            crops: Any number of crops, as image, row, column, channel.
            full_precision: Whether to compute in float32.
        """
        batches = torch.as_tensor(crops, device=self.device.torch_device).split(INFERENCE_BATCH_SIZE)
        logits = torch.cat([self.compute_logits(batch, full_precision=full_precision) for batch in batches])
        return np.asarray(logits.cpu(), dtype=np.float64)

    @torch.no_grad()
    def compute_logits(self, crops: Tensor, *, full_precision: bool, cache_key: Hashable = None) -> Tensor:
        """Return the logits of at most `INFERENCE_BATCH_SIZE` crops, with no host synchronization.

        Args:
            crops: uint8 values on the device, as image, row, column, channel.
            full_precision: Whether to compute in float32.
            cache_key: Identifies a batch that is scored after every round, in mixed precision. The output of the
                frozen layers is then cached, up to `_MAX_CACHE_BYTES` in total.
        """
        if cache_key is not None and self._frozen_layers and not full_precision:
            return self._compute_logits_with_cache(crops, cache_key)
        if not crops.is_cuda:
            return self._run_network(full_precision, crops)
        # With a fixed batch size, there is only one graph and one search for cuDNN's kernels.
        padded_crops = nn.functional.pad(crops, (0, 0, 0, 0, 0, 0, 0, INFERENCE_BATCH_SIZE - len(crops)))
        if (key := (full_precision, padded_crops.shape)) not in self._graphs:
            self._graphs[key] = capture_graph([partial(self._run_network, full_precision)], [padded_crops])
        return self._graphs[key](padded_crops)[: len(crops)]

    def _run_network(self, full_precision: bool, crops: Tensor) -> Tensor:
        with self.device.configure_kernels():
            features = self.compute_features(convert_to_tensor(crops, crops.device), full_precision=full_precision)
            return self.network.classify_features(features)

    def _compute_logits_with_cache(self, crops: Tensor, cache_key: Hashable) -> Tensor:
        with self.device.autocast():
            if (activations := self._activation_cache.get(cache_key)) is None:
                activations = self._frozen_layers(normalize_images(convert_to_tensor(crops, crops.device)))
                if (len(self._activation_cache) + 1) * activations.nbytes < _MAX_CACHE_BYTES:
                    self._activation_cache[cache_key] = activations
            features = self._remaining_layers(activations)
        return self.network.classify_features(features)
