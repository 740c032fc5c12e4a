"""A stock Flower app that does no training: it shows what transferring B3's weights costs. Flower runs this file."""

import json
import time
from pathlib import Path

import numpy as np
import torch  # noqa: F401  (any real client imports it)
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig, strategy
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

plain_client = ClientApp()
server = ServerApp()


def add_noise(array):
    return np.asarray(array + np.random.default_rng().normal(0, 1e-3, array.shape), array.dtype)


@plain_client.train()
def train_round(message, _):
    arrays = ArrayRecord({name: Array(add_noise(array.numpy())) for name, array in message.content["arrays"].items()})
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 10})}), reply_to=message)


class _LegacyClient(NumPyClient):
    def fit(self, parameters, config):
        return [add_noise(array) for array in parameters], 10, {}


secure_client = ClientApp(client_fn=lambda context: _LegacyClient().to_client(), mods=[secaggplus_mod])


@server.main()
def main(grid, context):
    config, timestamps, uploads = context.run_config, [], []
    tensors, send_and_receive = dict(np.load(config["weights"])), grid.send_and_receive

    def count_uploads(messages, timeout=None):
        replies = send_and_receive(messages, timeout=timeout)
        uploads.extend(sum(record.count_bytes() for record in reply.content.values()) for reply in replies)
        return replies

    def record_time(*_):
        timestamps.append(time.perf_counter())

    grid.send_and_receive = count_uploads
    while len(list(grid.get_node_ids())) < config["nodes"]:
        time.sleep(0.5)
    if config["secure"]:
        flat = np.concatenate([array.ravel() for array in tensors.values()]).astype(np.float32)
        averaging = strategy.FedAvg(
            fraction_evaluate=0, initial_parameters=ndarrays_to_parameters([flat]), evaluate_fn=record_time
        )
        legacy = LegacyContext(context, ServerConfig(config["rounds"]), averaging)
        DefaultWorkflow(SecAggPlusWorkflow(1.0, 1.0))(grid, legacy)
    else:
        arrays = ArrayRecord({name: Array(array) for name, array in tensors.items()})
        FedAvg(fraction_evaluate=0).start(grid, arrays, config["rounds"], evaluate_fn=record_time)
    result = {
        "seconds": float(np.median(np.diff(timestamps))),
        "upload": sum(uploads) / config["rounds"] / config["nodes"],
    }
    Path(config["out"] + ".partial").write_text(json.dumps(result))
    Path(config["out"] + ".partial").rename(config["out"])
