import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower_strategy

from glaucofed import Study
from glaucofed_common.core.state import TrainState
from glaucofed_common.flower.messages import initialize_run
from glaucofed_common.strategies import FedAdam, FedAvg, FedAvgM, FedBN, FedProx, create_strategy, validate_strategy
from support.updates import create_array, create_codec, sum_updates


@pytest.mark.parametrize(
    ("strategy", "reference"),
    [
        (FedAvg(), flower_strategy.FedAvg()),
        (FedAdam(server_learning_rate=0.1), flower_strategy.FedAdam(eta=0.1)),
        (
            FedAvgM(momentum=0.8, learning_rate=0.7),
            flower_strategy.FedAvgM(server_momentum=0.8, server_learning_rate=0.7),
        ),
    ],
)
def test_apply_update_matches_flower(strategy, reference):
    initialize_run(1)
    rng, sizes = np.random.default_rng(0), {"a": 30, "b": 10}
    state = TrainState(rng.normal(size=6).astype(np.float32))
    for round_number in (1, 2, 3):
        updates = {name: rng.normal(0, 0.1, 6).astype(np.float32) for name in sizes}
        replies = [
            Message(
                RecordDict(
                    {"a": ArrayRecord([state.weights + updates[name]]), "m": MetricRecord({"num-examples": size})}
                ),
                reply_to=Message(RecordDict(), 5, "train"),
            )
            for name, size in sizes.items()
        ]
        is_fedavgm = isinstance(strategy, FedAvgM)
        reference.current_arrays = ArrayRecord([state.weights]) if is_fedavgm else {"0": state.weights}
        (expected,) = reference.aggregate_train(round_number, replies)[0].to_numpy_ndarrays()
        state = strategy.apply_update(state, sum_updates(updates, sizes).compute_mean(), round_number, 1.6)
        assert state.weights == pytest.approx(expected, abs=1e-5)


def test_fedprox_adds_proximal_gradient():
    parameter, unused_parameter = torch.tensor([3.0, 1.0], requires_grad=True), torch.ones(1, requires_grad=True)
    parameter.grad = torch.tensor([10.0, 10.0])
    FedProx(proximal_mu=0.5).adjust_gradients([parameter, unused_parameter], [torch.tensor([1.0, 2.0]), torch.zeros(1)])
    assert parameter.grad.tolist() == [11, 9.5]
    assert unused_parameter.grad is None


@pytest.mark.parametrize(
    ("name", "expected", "adjusts_gradients", "local_mask"),
    [
        ("fedavg", FedAvg(server_step=3), False, [False, False]),
        ("fedprox", FedProx(server_step=3, proximal_mu=0.7), True, [False, False]),
        ("fedadam", FedAdam(server_step=3, server_learning_rate=0.2), False, [False, False]),
        ("fedbn", FedBN(server_step=3), False, [False, True]),
    ],
)
def test_create_strategy_from_settings(name, expected, adjusts_gradients, local_mask):
    study = Study(federation={"strategy": name, "server_step": 3, "proximal_mu": 0.7, "server_learning_rate": 0.2})
    strategy = create_strategy(study.federation)
    assert strategy == expected
    assert strategy.adjusts_gradients() == adjusts_gradients
    assert strategy.get_local_mask(create_codec(2, statistic_count=1).masks).tolist() == local_mask
    assert strategy.has_local_parameters() == any(local_mask)


def test_apply_update_keeps_input_state():
    state = TrainState(create_array(1, 2), {"first": create_array(1, 1), "second": create_array(1, 1)})
    for strategy in (FedAvg(), FedAdam(server_learning_rate=0.1)):
        strategy.apply_update(state, create_array(3, 3), 2, 1)
    assert [array.tolist() for array in (state.weights, *state.optimizer_state.values())] == [[1, 2], [1, 1], [1, 1]]


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("fedbn", {"batch_norm": "frozen"}, 'set training.batch_norm = "live"'),
        ("fedbn", {"secure_aggregation": True}, "fedbn cannot have secure aggregation"),
        ("fedprox", {"differential_privacy": True}, 'by fedavg, but federation.strategy is "fedprox"'),
        ("unknown", {}, "fedadam.*fedavg.*fedbn.*fedprox"),
    ],
)
def test_incompatible_settings_are_rejected(name, overrides, message):
    settings = {"batch_norm": "live", "secure_aggregation": False, "differential_privacy": False} | overrides
    validate_strategy("fedavg", **settings)
    with pytest.raises(ValueError, match=message):
        validate_strategy(name, **settings)
