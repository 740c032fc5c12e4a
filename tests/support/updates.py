"""Small updates, and their sum at the server."""

import numpy as np

from glaucofed_common.core.state import ParameterMasks
from glaucofed_common.wire.replies import Update
from glaucofed_common.wire.updates import UpdateCodec
from glaucofed_server.federation.aggregation import WeightedSum, normalize_weights


def create_array(*values):
    return np.array(values, dtype=np.float32)


def create_codec(size, step_size=None, statistic_count=0):
    """The last `statistic_count` entries are BatchNorm statistics, and the others trainable parameters."""
    mask = np.arange(size) >= size - statistic_count
    masks = ParameterMasks(statistics=mask, batch_norm=mask, trainable=~mask, learned_statistics=mask)
    return UpdateCodec(masks, step_size)


def sum_updates(updates, site_weights, codec=None):
    codec = codec or create_codec(len(next(iter(updates.values()))))
    update_sum = WeightedSum(codec, normalize_weights(site_weights))
    for name, update in updates.items():
        values = codec.quantize_update(update) if codec.step_size else update
        update_sum.add_reply(name, Update(array=codec.to_bytes(values)))
    return update_sum
