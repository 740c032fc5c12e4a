"""FedBN (Li et al., 2021)."""

from typing import override

from glaucofed_common.core.state import Mask, ParameterMasks
from glaucofed_common.strategies.base import Strategy, register_strategy


@register_strategy("fedbn")
class FedBN(Strategy):
    """Keep the scale, shift and statistics of every BatchNorm layer at each site."""

    requires_live_batch_norm = True

    @override
    def get_local_mask(self, masks: ParameterMasks) -> Mask:
        return masks.batch_norm
