"""The site's half of SecAgg+. It checks each stage against the policy, and records which sum contains each update."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, Context

from glaucofed_client.privacy.policy import Policy
from glaucofed_client.privacy.submissions import SubmissionLog
from glaucofed_client.training.local_rounds import LocalRounds
from glaucofed_common.core.state import Weights
from glaucofed_common.flower.secaggplus import (
    MAX_MAGNITUDE,
    MAX_PARTICIPANTS,
    Key,
    MaskedVector,
    ProtocolFields,
    Stage,
    get_setup_parameters,
    run_client_stage,
)
from glaucofed_common.models.weights import flatten_weights
from glaucofed_common.wire.bounds import UpdateBound
from glaucofed_common.wire.packing import MaskedLayout
from glaucofed_common.wire.replies import Failure, RejectedError
from glaucofed_common.wire.requests import MaskingStage, TrainMasked
from glaucofed_common.wire.updates import ByteArray, IntegerArray, UpdateCodec

_PROTOCOL_STATE_KEY = "glaucofed.protocol_state"


@dataclass(frozen=True)
class SecureAggregationClient:
    """Handles one message of a secure sum.

    Two sums that differ by one site would reveal that site's update, so an update is only ever part of the sum of one
    participant set.

    Attributes:
        site_name: This site's key in `request.site_weights`.
        request: The message.
        policy: The site's policy.
        records_directory: The directory of the `SubmissionLog`, which all runs share.
        node_context: Flower's context, which holds the protocol's state between messages.
    """

    site_name: str
    request: MaskingStage
    policy: Policy
    records_directory: Path
    node_context: Context

    def exchange_keys(self) -> ProtocolFields:
        """Run the setup, key sharing or unmasking stage, and return the fields of the reply.

        Raises:
            RejectedError: If the stage is out of order, or its parameters or participants violate the policy.
        """
        fields = self.request.protocol_fields
        if fields.get(Key.STAGE) == Stage.SETUP:
            self._check_parameters()
            self._submissions.record_announcement()
            self.node_context.state[_PROTOCOL_STATE_KEY] = ConfigRecord({"sum_id": self._sum_id, "stage": Stage.SETUP})
        elif fields.get(Key.STAGE) == Stage.SHARE_KEYS:
            self._check_participants(int(key) for key in fields if key != Key.STAGE)
            self._advance_stage(Stage.SETUP, Stage.SHARE_KEYS)
        else:
            self._authorize_unmasking(fields[Key.ACTIVE_NODE_ID_LIST], fields[Key.DEAD_NODE_ID_LIST])
        return run_client_stage(fields, self._participant_index, self.node_context).fields

    def check_before_training(self, weights: Weights) -> None:
        """Enter the stage that collects masked vectors, and check and record its participant set.

        Args:
            weights: The round's starting weights.

        Raises:
            RejectedError: If the stage is out of order, the participants are not the announced ones, or an earlier run
                from `weights` had other participants.
        """
        self._advance_stage(Stage.SHARE_KEYS, Stage.COLLECT_MASKED_VECTORS)
        self._check_participants([self._participant_index, *self.request.protocol_fields[Key.SOURCE_LIST]])
        self._submissions.admit_participants(weights, allow_changes=self.policy.allow_participant_changes)

    def select_salt(self, secret: bytes) -> str:
        """Return the secret seed of this round's batches, which no other participant set receives.

        Args:
            secret: The site's batch secret for the run.
        """
        salt, is_repeated = self._submissions.get_salt(secret)
        self._protocol_state["salt"], self._protocol_state["is_repeated"] = salt, is_repeated
        return salt

    def encode_update(self, codec: UpdateCodec, values: Weights, local_rounds: LocalRounds) -> ByteArray:
        """Return the site's weighted update, masked, as the array of its reply.

        Args:
            codec: The round's codec.
            values: From `codec.quantize_update`, trained with the salt from `select_salt`.
            local_rounds: The site's trainer and split.

        Raises:
            RejectedError: If the update exceeds its bound, for which the sum could overflow.
        """
        request = self.request
        assert isinstance(request, TrainMasked)
        head_size = flatten_weights(local_rounds.trainer.network.head).size
        image_counts = {self.site_name: len(local_rounds.split.train)}
        round_numbers = range(request.round, request.round + 1)
        bound = UpdateBound(request.context.study, codec, request.array, head_size, round_numbers, image_counts)
        if bound.is_exceeded(values, {self.site_name: 1}):
            raise RejectedError(Failure.UPDATE_EXCEEDS_BOUND)
        integers = codec.to_fixed_point(values, request.site_weights[self.site_name])
        return MaskedLayout(bound, request.bit_width).pack_vector(self.mask_update(codec.split_limbs(integers)))

    def mask_update(self, integers: IntegerArray) -> MaskedVector:
        """Record the submission, and return the masked update.

        Args:
            integers: The weighted update in fixed point, trained with the salt from `select_salt`.

        Raises:
            RejectedError: If a magnitude is `MAX_MAGNITUDE` or more, which Flower would clip.
        """
        if np.abs(integers).max() >= MAX_MAGNITUDE:
            raise RejectedError(Failure.DIVERGED, "The update is too large to be masked without clipping.")
        self._submissions.record_submission(str(self._protocol_state["salt"]), self.request.site_weights)
        result = run_client_stage(
            self.request.protocol_fields, self._participant_index, self.node_context, integers.astype(np.int32)
        )
        assert result.masked_vector is not None
        return result.masked_vector

    @property
    def _submissions(self) -> SubmissionLog:
        return SubmissionLog(self.records_directory, self.request)

    @property
    def _participant_names(self) -> list[str]:
        return sorted(self.request.site_weights)

    @property
    def _participant_index(self) -> int:
        """This site's position in `_participant_names`, from 1."""
        return self._participant_names.index(self.site_name) + 1

    @property
    def _sum_id(self) -> str:
        """The values that every stage of one sum must have in common."""
        context = self.request.context
        return ascii((context.run, context.trial, self.request.round, dict(self.request.site_weights)))

    @property
    def _protocol_state(self) -> ConfigRecord:
        """The state is in memory only, like the keys of the sum, so a restart of the site interrupts the sum."""
        state = self.node_context.state.config_records.get(_PROTOCOL_STATE_KEY)
        if state is None or state["sum_id"] != self._sum_id:
            raise RejectedError(Failure.MASKING_INTERRUPTED)
        return state

    def _advance_stage(self, previous_stage: str, stage: str) -> None:
        """Reject a stage that is out of order or repeated. A restart of the server can deliver a stage twice."""
        if self.request.protocol_fields.get(Key.STAGE) != stage:
            raise RejectedError(Failure.BAD_REQUEST)
        if self._protocol_state["stage"] != previous_stage:
            raise RejectedError(Failure.MASKING_INTERRUPTED)
        self._protocol_state["stage"] = stage

    def _check_parameters(self) -> None:
        fields, participant_count = dict(self.request.protocol_fields), len(self._participant_names)
        threshold = fields.pop(Key.THRESHOLD, 0)
        min_threshold = max(self.policy.fewest_participants, participant_count // 2 + 1)
        if (
            fields != get_setup_parameters(participant_count)
            or not min_threshold <= threshold <= participant_count <= MAX_PARTICIPANTS
        ):
            raise RejectedError(
                Failure.WEAK_MASKING,
                f"The request has a threshold of {threshold} among {participant_count} participants. This site needs "
                f"a threshold of at least {min_threshold} (see fewest_participants in policy.toml), at most "
                f"{MAX_PARTICIPANTS} participants, and the standard SecAgg+ parameters.",
            )

    def _check_participants(self, participant_indices: Iterable[int]) -> None:
        if sorted(participant_indices) != list(range(1, len(self._participant_names) + 1)):
            raise RejectedError(Failure.WEAK_MASKING, "The participants are not those that were announced.")

    def _authorize_unmasking(self, active_indices: list[int], dropped_indices: list[int]) -> None:
        # A participant in both lists would have both of its secrets revealed.
        self._check_participants([*active_indices, *dropped_indices])
        if self._participant_index not in active_indices or len(active_indices) < self.policy.fewest_participants:
            raise RejectedError(
                Failure.WEAK_MASKING,
                f"The request is to unmask a sum of {len(active_indices)} participants. The sum must include this site "
                f"and have at least {self.policy.fewest_participants} (fewest_participants in policy.toml).",
            )
        self._advance_stage(Stage.COLLECT_MASKED_VECTORS, Stage.UNMASK)
        # A repeated update may already have been unmasked in the sum of the full set, so it cannot join a subset.
        if "salt" not in self._protocol_state or (dropped_indices and self._protocol_state["is_repeated"]):
            raise RejectedError(Failure.MASKING_INTERRUPTED)
        active_names = [self._participant_names[index - 1] for index in active_indices]
        site_weights = {name: self.request.site_weights[name] for name in active_names}
        self._submissions.record_submission(str(self._protocol_state["salt"]), site_weights)
