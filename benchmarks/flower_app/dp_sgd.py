"""Flower with Opacus: FedAvg over clients that each run DP-SGD. `flower_tabular.py` runs it.

It is an app for `flwr run`, and a program: `tune WORK`, `server WORK ADDRESS` or `client WORK ADDRESS SILO`.
WORK holds the encoded rows and `plan.json`, and gets the predictions.
"""

import json
import os
import sys
from pathlib import Path

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

import numpy as np
import torch
from flwr.client import ClientApp, NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig, start_server
from flwr.server.strategy import FedAvg
from flwr.server.strategy.aggregate import aggregate
from opacus import PrivacyEngine
from opacus.accountants.utils import get_noise_multiplier
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH, MAX_GRAD_NORM, HIDDEN = 256, 1.0, 32


def read_plan(work):
    return json.loads((work / "plan.json").read_text())


def network(inputs, weights=None):
    model = nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1))
    if weights is not None:
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, weights), strict=True)))
    return model


def weights_of(model):
    return [tensor.numpy() for tensor in model.state_dict().values()]


@torch.no_grad()
def predict(weights, x):
    return network(x.shape[1], weights)(torch.from_numpy(x))[:, 0].numpy()


def loader_of(rows):
    return DataLoader(TensorDataset(torch.from_numpy(rows["x"]), torch.from_numpy(rows["y"])), BATCH)


def train(weights, rows, noise_multiplier, rate):
    """One epoch of DP-SGD with Poisson sampling."""
    model = network(rows["x"].shape[1], weights)
    private, optimiser, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), rate),
        data_loader=loader_of(rows),
        noise_multiplier=noise_multiplier,
        max_grad_norm=MAX_GRAD_NORM,
    )
    for x, y in loader:
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(private(x)[:, 0], y).backward()
        optimiser.step()
    return weights_of(model), len(rows["y"])


def tune(work):
    """Saves each silo's noise for the whole job, and each rate's predictions for a tenth of the rows."""
    plan = read_plan(work)
    silos = [dict(np.load(work / f"silo-{silo}.npz")) for silo in range(plan["silos"])]
    target = {"target_epsilon": plan["epsilon"], "target_delta": plan["delta"], "epochs": plan["rounds"]}
    noise = [
        get_noise_multiplier(sample_rate=1 / len(loader_of(s)), accountant="prv", **target) for s in silos
    ]
    kept = [{name: each[len(each) // 10 :] for name, each in silo.items()} for silo in silos]
    x, y = (np.concatenate([silo[name][: len(silo[name]) // 10] for silo in silos]) for name in "xy")
    scores = []
    for rate in plan["rates"]:
        weights = weights_of(network(plan["inputs"]))
        for _ in range(plan["rounds"]):
            weights = aggregate([train(weights, *each, rate) for each in zip(kept, noise, strict=True)])
        scores.append(predict(weights, x))
    np.savez(work / "tuning.npz", noise=noise, labels=y, scores=scores)


class Silo(NumPyClient):
    def __init__(self, work, silo):
        self.work, self.silo = work, silo

    def fit(self, parameters, config):
        plan, rows = read_plan(self.work), dict(np.load(self.work / f"silo-{self.silo}.npz"))
        return *train(parameters, rows, plan["noise"][self.silo], plan["rate"]), {}


def server_parts(work):
    plan = read_plan(work)

    def save_predictions(number, weights, _):
        if number == plan["rounds"]:
            np.save(work / "predictions.npy", predict(weights, np.load(work / "test.npy")))

    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=plan["silos"],
        min_available_clients=plan["silos"],
        accept_failures=False,
        evaluate_fn=save_predictions,
        initial_parameters=ndarrays_to_parameters(weights_of(network(plan["inputs"]))),
    )
    return {"strategy": strategy, "config": ServerConfig(plan["rounds"])}


server_app = ServerApp(
    server_fn=lambda context: ServerAppComponents(**server_parts(Path(context.run_config["work"])))
)
client_app = ClientApp(
    lambda context: Silo(Path(context.run_config["work"]), context.node_config["silo"]).to_client()
)

if __name__ == "__main__":
    match sys.argv[1:]:
        case "tune", work:
            tune(Path(work))
        case "server", work, address:
            start_server(server_address=address, **server_parts(Path(work)))
        case "client", work, address, silo:
            start_client(
                server_address=address, client=Silo(Path(work), int(silo)).to_client(), insecure=True
            )
