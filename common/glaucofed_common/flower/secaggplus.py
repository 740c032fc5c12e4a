"""Flower's SecAgg+ as an exact sum of integer vectors, with cryptographic masks.

Its quantizer is configured to pass integers of at most `MAX_MAGNITUDE` unchanged, and masked values have 32 bits.
Participants are identified by indices from 1, which serve as Flower's node ids.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from math import prod
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.common import Code, FitIns, FitRes, Status, bytes_to_ndarray, ndarray_to_bytes, ndarrays_to_parameters
from flwr.common.secure_aggregation.secaggplus_constants import RECORD_KEY_CONFIGS, Key, Stage
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from flwr.server import LegacyContext
from flwr.server.workflow import constant
from flwr.server.workflow.secure_aggregation import secaggplus_workflow
from numpy.typing import NDArray

from glaucofed_common.flower.messages import assign_message_id

__all__ = [
    "MAX_MAGNITUDE",
    "MAX_PARTICIPANTS",
    "Key",
    "MaskedVector",
    "ProtocolFields",
    "Stage",
    "StageResult",
    "compute_secure_sum",
    "get_setup_parameters",
    "run_client_stage",
]

MAX_MAGNITUDE = 2**23
MAX_PARTICIPANTS = 255
_MODULUS = 2**32
# Flower's package exports a function under the name of this module, which hides the module from `import`.
_client_module = import_module("flwr.client.mod.secure_aggregation.secaggplus_mod")

ProtocolFields = Mapping[str, Any]
MaskedVector = NDArray[np.uint32]
SecureSum = tuple[NDArray[np.int64], set[int]]
"""The sum, and the indices of the participants whose vectors it includes."""


@dataclass(frozen=True)
class StageResult:
    """A participant's reply in one stage."""

    fields: ProtocolFields
    masked_vector: MaskedVector | None = None


StageExchange = Callable[[Mapping[int, ProtocolFields]], Iterable[tuple[int, StageResult]]]
"""Sends one stage's fields to each participant, by index, and yields the valid replies."""


def generate_masks(secret: bytes, modulus: int, shapes: Sequence[tuple[int, ...]]) -> list[NDArray[np.int64]]:
    """Return masks from AES-256 in counter mode. This replaces Flower's generator, which folds the secret to 32 bits.

    Args:
        secret: The key is derived from all its bytes.
        modulus: A power of two, at most 2**32. The values are below it.
        shapes: The shape of each mask.
    """
    key = HKDF(SHA256(), 32, salt=None, info=b"glaucofed secaggplus mask").derive(secret)
    encryptor = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    masks = (np.frombuffer(encryptor.update(bytes(4 * prod(shape))), "<u4").reshape(shape) for shape in shapes)
    return [(mask & np.uint32(modulus - 1)).astype(np.int64) for mask in masks]


vars(_client_module)["pseudo_rand_gen"] = vars(secaggplus_workflow)["pseudo_rand_gen"] = generate_masks


def get_setup_parameters(participant_count: int) -> ProtocolFields:
    """Return the fields that the setup stage must have, except the threshold. All participants are neighbours.

    Args:
        participant_count: The number of participants at the start of the round.
    """
    return {
        Key.STAGE: Stage.SETUP,
        Key.SAMPLE_NUMBER: participant_count,
        Key.SHARE_NUMBER: participant_count,
        Key.CLIPPING_RANGE: float(MAX_MAGNITUDE),
        Key.TARGET_RANGE: 2 * MAX_MAGNITUDE,
        Key.MOD_RANGE: _MODULUS,
        Key.MAX_WEIGHT: 1.0,
    }


def run_client_stage(
    fields: ProtocolFields,
    participant_index: int,
    node_context: Context,
    input_vector: NDArray[np.int32] | None = None,
) -> StageResult:
    """Run one stage as a participant.

    Args:
        fields: The server's request.
        participant_index: This participant's index, from 1.
        node_context: Its `state` holds the participant's secrets between stages.
        input_vector: The integers to mask. Only the stage that collects masked vectors needs it.

    Raises:
        ValueError: If Flower rejects `fields`, or the order of the stages.
    """
    request = Message(RecordDict({RECORD_KEY_CONFIGS: ConfigRecord(dict(fields))}), participant_index, "train")
    assign_message_id(request)

    def reply_with_input(message: Message, _: Context) -> Message:
        return Message(_create_fit_result([cast(NDArray[Any], input_vector)]), reply_to=message)

    reply = _client_module.secaggplus_mod(request, node_context, reply_with_input)
    reply_fields = dict(reply.content.config_records[RECORD_KEY_CONFIGS])
    if chunks := reply_fields.pop(Key.MASKED_PARAMETERS, None):
        masked_vector = np.concatenate([bytes_to_ndarray(chunk) for chunk in chunks]).astype(np.uint32)
        return StageResult(reply_fields, masked_vector)
    return StageResult(reply_fields)


def compute_secure_sum(participant_count: int, threshold: int, exchange: StageExchange) -> SecureSum | None:
    """Run all stages as the server. Return None if a dropout prevents the sum.

    Args:
        participant_count: At most `MAX_PARTICIPANTS`.
        threshold: The number of secret shares that reconstruct a secret.
        exchange: Called once for each stage.
    """
    workflow = secaggplus_workflow.SecAggPlusWorkflow(
        num_shares=1.0,
        reconstruction_threshold=threshold / participant_count,
        max_weight=1.0,
        clipping_range=float(MAX_MAGNITUDE),
        quantization_range=2 * MAX_MAGNITUDE,
        modulus_range=_MODULUS,
    )
    adapter, state = _WorkflowAdapter(participant_count, exchange), RecordDict()
    state[constant.MAIN_CONFIGS_RECORD] = ConfigRecord({constant.Key.CURRENT_ROUND: 1})
    state[constant.MAIN_PARAMS_RECORD] = ArrayRecord()
    try:
        workflow(cast(Any, adapter), LegacyContext(Context(0, 0, {}, state, {}), strategy=cast(Any, adapter)))
    except _EarlyDropoutError:
        return None
    return adapter.result


class _EarlyDropoutError(Exception):
    """Flower cannot recover from a dropout in the first two stages. No site has trained yet, so a retry is fast."""


class _WorkflowAdapter:
    """Implements the methods of both the Grid and the strategy that Flower's workflow calls."""

    def __init__(self, participant_count: int, exchange: StageExchange) -> None:
        self._participant_count, self._exchange = participant_count, exchange
        self.result: SecureSum | None = None

    def configure_fit(self, *_: object) -> list[tuple[SimpleNamespace, FitIns]]:
        indices = range(1, self._participant_count + 1)
        return [(SimpleNamespace(node_id=index), FitIns(ndarrays_to_parameters([]), {})) for index in indices]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        requests = {message.metadata.dst_node_id: message for message in messages}
        fields = {
            index: dict(request.content.config_records[RECORD_KEY_CONFIGS]) for index, request in requests.items()
        }
        replies = []
        for index, result in _accumulate_masked_vectors(self._exchange(fields)):
            content, reply_fields = _create_fit_result([]), dict(result.fields)
            if (vector := result.masked_vector) is not None:
                # Flower expects the masked weight and the masked values as separate arrays.
                chunks = vector[:1], vector[1:]
                reply_fields[Key.MASKED_PARAMETERS] = [ndarray_to_bytes(chunk.astype(np.int64)) for chunk in chunks]
            content[RECORD_KEY_CONFIGS] = ConfigRecord(reply_fields)
            assign_message_id(requests[index])
            replies.append(Message(content, reply_to=requests[index]))
        if len(replies) < len(requests) and next(iter(fields.values()))[Key.STAGE] in (Stage.SETUP, Stage.SHARE_KEYS):
            raise _EarlyDropoutError
        return replies

    def aggregate_fit(self, _round: int, results: Sequence[tuple[Any, FitRes]], _failures: object) -> tuple[None, None]:
        mean = bytes_to_ndarray(results[0][1].parameters.tensors[0])
        self.result = np.rint(mean * len(results)).astype(np.int64), {proxy.node_id for proxy, _ in results}
        return None, None


def _accumulate_masked_vectors(results: Iterable[tuple[int, StageResult]]) -> Iterator[tuple[int, StageResult]]:
    """Sum masked vectors on arrival, since Flower would hold them all in memory.

    The first participant's result gets the sum. The others get two zeros, which broadcast.
    """
    total, indices = None, []
    for index, result in results:
        if result.masked_vector is None:
            yield index, result
        else:
            total = result.masked_vector if total is None else total + result.masked_vector
            indices.append(index)
    for index in indices:
        yield index, StageResult({}, total if index == indices[0] else np.zeros(2, np.uint32))


def _create_fit_result(arrays: list[NDArray[Any]]) -> RecordDict:
    return fitres_to_recorddict(FitRes(Status(Code.OK, ""), ndarrays_to_parameters(arrays), 1, {}), keep_input=False)
