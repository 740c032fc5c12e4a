"""A round's sum under SecAgg+, in which the server receives no site's unmasked update."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from glaucofed_common.core.errors import GlaucofedError
from glaucofed_common.flower.secaggplus import (
    MAX_PARTICIPANTS,
    Key,
    ProtocolFields,
    Stage,
    StageResult,
    compute_secure_sum,
)
from glaucofed_common.settings.study import Study
from glaucofed_common.wire.bounds import UpdateBound
from glaucofed_common.wire.packing import MaskedLayout, compute_bit_width
from glaucofed_common.wire.replies import Failure, Keys, MaskedUpdate
from glaucofed_common.wire.requests import MaskingStage, TrainMasked, TrainRound
from glaucofed_common.wire.updates import IntegerArray
from glaucofed_server.federation.aggregation import WeightedSum
from glaucofed_server.federation.site_pool import MALFORMED_REPLY, Rejection, SitePool

MIN_PARTICIPANTS = 3
_EXPECTED_REPLY_KEYS = {
    Stage.SETUP: {Key.PUBLIC_KEY_1, Key.PUBLIC_KEY_2},
    Stage.SHARE_KEYS: {Key.DESTINATION_LIST, Key.CIPHERTEXT_LIST},
    Stage.UNMASK: {Key.NODE_ID_LIST, Key.SHARE_LIST},
}
_INTERRUPTED = Rejection.from_failure(Failure.MASKING_INTERRUPTED)


class _SiteRestartedError(Exception):
    """A site restarted and lost its secrets. Nothing is unmasked yet, so the same participants can start again."""


def validate_site_count(study: Study, site_count: int) -> None:
    """Check that secure aggregation, if the study uses it, supports the number of sites.

    Args:
        study: The study to run.
        site_count: The number of sites that train the core model.

    Raises:
        GlaucofedError: If `site_count` is below `MIN_PARTICIPANTS` or above `MAX_PARTICIPANTS`.
    """
    is_secure = study.core_arm and study.federation.secure_aggregation
    if is_secure and not MIN_PARTICIPANTS <= site_count <= MAX_PARTICIPANTS:
        raise GlaucofedError(
            f"Secure aggregation needs {MIN_PARTICIPANTS} to {MAX_PARTICIPANTS} hospitals that train the core model, "
            f"and this study has {site_count}. With two, each could subtract its own update from the sum. Change the "
            "number of hospitals, or set federation.secure_aggregation = false."
        )


@dataclass(frozen=True)
class SecureRound:
    """Collects the updates for one `TrainRound` request into `update_sum`, without sending that request itself."""

    sites: SitePool
    request: TrainRound
    update_sum: WeightedSum
    bound: UpdateBound
    quorum: int
    """The minimum number of sites in the sum. The threshold is the larger of this and a majority of participants."""

    def collect_updates(self) -> None:
        """Run SecAgg+, and repeat it without the dropouts while a quorum is left. On failure, no site contributes.

        Raises:
            GlaucofedError: If the sum exceeds the sum of its sites' bounds.
        """
        update_sum = self.update_sum
        for attempt in range(len(update_sum.site_weights) + 1):
            if attempt:
                rejections = update_sum.rejections.items()
                update_sum.rejections = {name: rejection for name, rejection in rejections if rejection != _INTERRUPTED}
            names = sorted(update_sum.site_weights.keys() - update_sum.rejections.keys())
            if len(names) < self.quorum:
                return
            threshold = max(self.quorum, len(names) // 2 + 1)
            limits = self.bound.compute_limits(self._get_site_weights(names))
            layout = MaskedLayout(self.bound, compute_bit_width(limits.regular))
            with suppress(_SiteRestartedError):
                if result := compute_secure_sum(len(names), threshold, partial(self._exchange_stage, names, layout)):
                    total, indices = result
                    self._accept_sum(layout.extend_signs(total), [names[index - 1] for index in sorted(indices)])
                    return

    def _accept_sum(self, limbs: IntegerArray, names: list[str]) -> None:
        update_sum = self.update_sum
        total = update_sum.codec.join_limbs(limbs)
        if self.bound.is_exceeded(update_sum.codec.from_fixed_point(total), self._get_site_weights(names)):
            raise GlaucofedError(
                f"Round {self.request.round}: the sum of the masked updates exceeds the sum of their norm bounds, and "
                f"was rejected. One of {', '.join(names)} has a modified installation or faulty hardware, and secure "
                "aggregation hides which. Earlier rounds are saved, and the same command continues once it is fixed."
            )
        update_sum.total, update_sum.contributors = total, set(names)
        # A site that drops out in the last stage is still in the sum.
        for name in names:
            update_sum.rejections.pop(name, None)

    def _get_site_weights(self, names: list[str]) -> dict[str, float]:
        return {name: self.update_sum.site_weights[name] for name in names}

    def _exchange_stage(
        self, names: list[str], layout: MaskedLayout, fields_by_index: Mapping[int, ProtocolFields]
    ) -> Iterator[tuple[int, StageResult]]:
        stage = next(iter(fields_by_index.values()))[Key.STAGE]
        is_training_stage = stage == Stage.COLLECT_MASKED_VECTORS
        site_weights = self._get_site_weights(names)
        create_request: Callable[..., MaskingStage] = MaskingStage
        if is_training_stage:
            create_request = partial(TrainMasked, array=self.request.array, bit_width=layout.bit_width)
        requests = {
            names[index - 1]: create_request(
                context=self.request.context,
                round=self.request.round,
                site_weights=site_weights,
                protocol_fields=fields,
            )
            for index, fields in fields_by_index.items()
        }
        reply_type: type[MaskedUpdate | Keys] = MaskedUpdate if is_training_stage else Keys
        for name, reply in self.sites.send_requests(requests, reply_type):
            if isinstance(reply, Keys) and reply.protocol_fields.keys() == _EXPECTED_REPLY_KEYS[stage]:
                yield names.index(name) + 1, StageResult(reply.protocol_fields)
            elif isinstance(reply, MaskedUpdate) and layout.is_valid_payload(reply.array):
                yield names.index(name) + 1, StageResult({}, layout.unpack_vector(reply.array))
            else:
                self.update_sum.rejections[name] = reply if isinstance(reply, Rejection) else MALFORMED_REPLY
        if is_training_stage and _INTERRUPTED in self.update_sum.rejections.values():
            raise _SiteRestartedError
