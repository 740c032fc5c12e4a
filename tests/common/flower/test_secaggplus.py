from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from flwr.app import Context, RecordDict

from glaucofed import Study
from glaucofed_common.flower import secaggplus
from glaucofed_common.flower.messages import initialize_run
from glaucofed_common.flower.secaggplus import MAX_MAGNITUDE, compute_secure_sum, generate_masks, run_client_stage
from glaucofed_common.models.pretrained import create_initial_model
from glaucofed_common.models.weights import create_parameter_masks, flatten_weights
from glaucofed_common.wire.bounds import UpdateBound
from glaucofed_common.wire.packing import MaskedLayout, compute_bit_width
from glaucofed_common.wire.updates import UpdateCodec
from glaucofed_server.federation.aggregation import normalize_weights
from support.updates import create_codec


def run_protocol(vectors, transfer_vector=lambda vector: vector):
    """Return the secure sum of `vectors`, and each received masked vector without its leading weight."""
    initialize_run(1)
    node_contexts, masked_vectors = [Context(1, 1, {}, RecordDict(), {}) for _ in vectors], []

    def exchange_stage(fields_by_index):
        for index, fields in sorted(fields_by_index.items()):
            result = run_client_stage(fields, index, node_contexts[index - 1], vectors[index - 1].astype(np.int32))
            if result.masked_vector is not None:
                result = replace(result, masked_vector=transfer_vector(result.masked_vector))
                masked_vectors.append(result.masked_vector[1:])
            yield index, result

    total, _ = compute_secure_sum(len(vectors), len(vectors), exchange_stage)
    return total, masked_vectors


@pytest.fixture
def vectors():
    return np.random.default_rng(0).integers(-1000, 1000, (3, 5000))


def test_masks_are_aes_ctr_keyed_by_entire_secret():
    secret = bytes(range(32))
    key = HKDF(SHA256(), 32, None, b"glaucofed secaggplus mask").derive(secret)
    counter_blocks = b"".join(counter.to_bytes(16) for counter in range(3))
    expected = np.frombuffer(Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counter_blocks), "<u4")
    assert np.concatenate(generate_masks(secret, 2**32, [(1,), (11,)])).tolist() == expected.tolist()
    # Flower's generator folds the 32-bit words with XOR, so it gives equal masks for these two secrets.
    permuted_secret = secret[4:8] + secret[:4] + secret[8:]
    assert not np.array_equal(generate_masks(secret, 2**32, [(4,)]), generate_masks(permuted_secret, 2**32, [(4,)]))


def test_masks_hide_values_and_cancel_in_sum(vectors):
    total, masked_vectors = run_protocol(vectors)
    assert total.tolist() == vectors.sum(0).tolist()
    for masked_vector, vector in zip(masked_vectors, vectors, strict=True):
        assert abs(np.corrcoef(masked_vector, vector)[0, 1]) < 0.08
        assert masked_vector.std() > 1e9


def test_flower_uses_only_aes_generator(vectors, monkeypatch):
    """With a key stream of zeros, a mask from any other generator would change the vectors or the sum."""
    keys = []

    def create_null_cipher(algorithm, _mode):
        keys.append(algorithm.key)
        return SimpleNamespace(encryptor=lambda: SimpleNamespace(update=bytes))

    monkeypatch.setattr(secaggplus, "Cipher", create_null_cipher)
    total, masked_vectors = run_protocol(vectors)
    assert total.tolist() == vectors.sum(0).tolist()
    assert (np.array(masked_vectors, dtype=int) - MAX_MAGNITUDE).tolist() == vectors.tolist()
    # Three private masks (a site and the server) and three pairwise masks (two sites) are each generated twice.
    assert (len(keys), len(set(keys))) == (12, 6)


@pytest.mark.usefixtures("real_data_directory")
def test_secure_sum_of_pretrained_b3_matches_plain_sum():
    study = Study(training={"batch_norm": "live", "frozen_share": 0}, federation={"size_exponent": 1})
    model, rng = create_initial_model(study, None), np.random.default_rng(0)
    weights, masks = flatten_weights(model), create_parameter_masks(model, study.training)
    codec = UpdateCodec.from_study(study, masks, 3)
    site_weights = list(normalize_weights({"a": 30, "b": 2000, "c": 100_000}).values())
    updates = [
        rng.normal(0, 1e-3, weights.size) * masks.trainable + rng.uniform(-1, 3) * weights * masks.learned_statistics
        for _ in site_weights
    ]
    assert np.abs(updates).max() > 1000
    terms = [
        codec.to_fixed_point(codec.quantize_update(np.float32(update)), site_weight)
        for update, site_weight in zip(updates, site_weights, strict=True)
    ]
    total = codec.join_limbs(run_protocol([codec.split_limbs(term) for term in terms])[0])
    assert np.array_equal(total, sum(terms))
    expected, mean = np.average(updates, axis=0, weights=site_weights), codec.decode_mean(total, 1)
    assert np.abs(mean - expected)[masks.trainable].max() < 0.51 * codec.step_size
    np.testing.assert_allclose(mean[masks.statistics], expected[masks.statistics], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("training", "round_number"),
    [({}, 1), ({}, 8), ({}, 16), ({"steps_per_round": 1}, 1), ({"steps_per_round": 100}, 9), ({"optimizer": "sgd"}, 2)],
)
def test_narrow_sum_is_exact_at_the_bound(training, round_number):
    rng, study = np.random.default_rng(0), Study(training=training)
    weights, image_counts = rng.normal(0, 0.4, 4001).astype(np.float32), {"a": 30, "b": 2000, "c": 100_000}
    codec = UpdateCodec.from_study(study, create_codec(weights.size, statistic_count=5).masks, round_number)
    bound = UpdateBound(study, codec, weights, 10, range(round_number, round_number + 1), image_counts)
    site_weights, signs = normalize_weights(image_counts), rng.choice([-1, 1], weights.size)
    layout = MaskedLayout(bound, compute_bit_width(bound.compute_limits(site_weights).regular))
    terms = []
    for name, site_weight in site_weights.items():
        limits = bound.compute_limits({name: 1})
        magnitudes = np.full(weights.size, int(limits.regular))
        magnitudes[bound.wide_indices] = min(int(limits.wide), 30_000)
        terms.append(codec.to_fixed_point(np.float32(signs * magnitudes), site_weight))

    def transfer_vector(masked_vector):
        payload = layout.pack_vector(masked_vector)
        assert layout.is_valid_payload(payload) and not layout.is_valid_payload(payload[1:])
        return layout.unpack_vector(payload)

    total, masked_vectors = run_protocol([codec.split_limbs(term) for term in terms], transfer_vector)
    assert np.array_equal(codec.join_limbs(layout.extend_signs(total)), sum(terms))
    regular_values = np.delete(np.arange(codec.parameter_count), bound.wide_indices)
    assert np.abs(sum(terms)[regular_values]).max() >= 0.99 * 2 ** (layout.bit_width - 2), "one bit less would do"
    bits = np.array(masked_vectors)[:, regular_values, None] >> np.arange(layout.bit_width) & 1
    assert np.abs((bits == (signs[regular_values, None] > 0)).mean(axis=1) - 0.5).max() < 0.06
