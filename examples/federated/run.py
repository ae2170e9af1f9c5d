"""Trains a classifier of digits by federated averaging under Flower, all on this machine.

Run ``python run.py OUT.onnx``. It starts a server on the loopback address, and a process for each
client. A client sees only its own share of the examples, and sends back only weights.
"""

import argparse
import json
import multiprocessing
import os
import socket
from pathlib import Path

# Flower reads these when it is imported.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"

import flwr
import numpy as np
import onnx
import onnx.parser
import whaam
from flwr.common import NDArrays, Scalar

DIGITS = Path(__file__).parent.parent / "digits"
CLIENTS = 3
ROUNDS = 5
HIDDEN = 64

GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
digits (float[batch, 64] pixels) => (float[batch, 10] logits) {
    hidden = MatMul (pixels, "hidden.weight")
    normal = BatchNormalization (
        hidden, "norm.weight", "norm.bias", "norm.running_mean", "norm.running_var")
    active = Relu (normal)
    logits = Gemm (active, "head.weight", "head.bias")
}
"""


def new_trainer() -> whaam.Trainer:
    """A trainer of a small network with BatchNorm, whose first weights are always the same."""
    rng = np.random.default_rng(0)
    weights = {
        "hidden.weight": rng.normal(0, 0.1, (64, HIDDEN)),
        "norm.weight": np.ones(HIDDEN),
        "norm.bias": np.zeros(HIDDEN),
        "norm.running_mean": np.zeros(HIDDEN),
        "norm.running_var": np.ones(HIDDEN),
        "head.weight": rng.normal(0, 0.1, (HIDDEN, 10)),
        "head.bias": np.zeros(10),
    }
    model = onnx.parser.parse_model(GRAPH)
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value.astype(np.float32), name))
    return whaam.Trainer(
        model,
        loss=whaam.CrossEntropy("logits"),
        optimizer=whaam.SGD(lr=0.1),
        batch_norm="update",
        threads=1,
    )


def get_arrays(trainer: whaam.Trainer) -> NDArrays:
    """The weights and the running statistics, in the order of their names."""
    weights = trainer.weights(buffers=True)
    return [weights[name] for name in sorted(weights)]


def set_arrays(trainer: whaam.Trainer, arrays: NDArrays) -> None:
    names = sorted(trainer.weights(buffers=True))
    trainer.set_weights(dict(zip(names, arrays, strict=True)))


class Client(flwr.client.NumPyClient):
    """Trains the server's weights for an epoch on one share of the examples."""

    def __init__(self, number: int) -> None:
        table = np.loadtxt(DIGITS / "train.csv", delimiter=",", skiprows=1)[number::CLIENTS]
        self.examples = {"pixels": table[:, :-1], "labels": table[:, -1]}
        self.trainer = new_trainer()

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        set_arrays(self.trainer, parameters)
        self.trainer.fit(self.examples, epochs=1)
        return get_arrays(self.trainer), len(self.examples["labels"]), {}


def run_client(number: int, address: str) -> None:
    # It may start before the server does, and then tries again.
    client = Client(number).to_client()
    flwr.client.start_client(server_address=address, client=client, insecure=True, max_wait_time=60)


def run_server(address: str, out: Path) -> None:
    trainer = new_trainer()

    def evaluate(
        server_round: int, arrays: NDArrays, config: dict[str, Scalar]
    ) -> tuple[float, dict[str, Scalar]]:
        set_arrays(trainer, arrays)
        metrics = trainer.evaluate(DIGITS / "test.csv")
        return float(metrics["loss"]), {"accuracy": float(metrics["accuracy"])}

    strategy = flwr.server.strategy.FedAvg(
        min_fit_clients=CLIENTS,
        min_available_clients=CLIENTS,
        accept_failures=False,
        fraction_evaluate=0,
        evaluate_fn=evaluate,
        initial_parameters=flwr.common.ndarrays_to_parameters(get_arrays(trainer)),
    )
    config = flwr.server.ServerConfig(num_rounds=ROUNDS)
    flwr.server.start_server(server_address=address, config=config, strategy=strategy)
    # The last evaluation has left the last average in the trainer.
    trainer.export(out)
    print(json.dumps(trainer.evaluate(DIGITS / "test.csv")))


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="where to write the averaged model")
    out = parser.parse_args().out
    address = free_address()
    # gRPC does not survive a fork.
    context = multiprocessing.get_context("spawn")
    for number in range(CLIENTS):
        context.Process(target=run_client, args=(number, address), daemon=True).start()
    run_server(address, out)
