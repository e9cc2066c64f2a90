"""CPU time of a private simulation of `examples/churn` on its synthetic rows, beside Apple's pfl 0.6.

Both train the same network on every user at every step, with user-level clipping, the same noise multiplier
and Adam, whose rate falls only in fedkg. fedkg's time is the whole `simulate`, with reading, the task's
check, histograms, masks and personal models. pfl's is only its training loop, on rows that are already
encoded. The example and pfl must both be installed.
"""

import argparse
import contextlib
import io
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism
from timing import print_table
from torch import nn

import fedkg
from fedkg.engine.planning import plan_job
from fedkg.task.registry import get_task

TASK = "churn"


class ForPfl(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def loss(self, x, y):
        return get_task(TASK).loss(self.network(x), y).mean()

    def metrics(self, x, y):
        return {}


def encoded_users(job, run):
    stage = job.spec.steps[-1].stage
    encoder, rng = stage.prepare(job.context, run.state), np.random.default_rng(0)
    for table in run.tables.values():
        for inputs in filter(None, (stage.encode(encoder, unit, rng) for unit in job.units(table))):
            yield [torch.from_numpy(inputs[name][: inputs["count"][0]]) for name in ("inputs", "target")]


def train_with_pfl(job, users):
    step, order = job.spec.steps[-1], itertools.cycle(range(len(users)))
    module = ForPfl(get_task(TASK).model(users[0][0].shape[1]))
    adam = torch.optim.Adam(module.parameters(), job.context.settings.learning_rate)
    noise = GaussianMechanism(step.stage.clip, (job.spec.cost * step.share) ** -0.5)
    data = FederatedDataset.from_slices(dict(enumerate(users)), lambda: next(order))
    steps = step.stage.total_steps
    FederatedAveraging().run(
        NNAlgorithmParams(steps, evaluation_frequency=steps, train_cohort_size=len(users), val_cohort_size=0),
        SimulatedBackend(data, data, [CentrallyAppliedPrivacyMechanism(noise)]),
        PyTorchModel(module, torch.optim.SGD, adam),
        # One step at a rate of 1 makes a user's update their gradient.
        NNTrainHyperParams(local_batch_size=None, local_num_epochs=1, local_learning_rate=1.0),
        NNEvalHyperParams(local_batch_size=None),
    )
    return module.network


@torch.no_grad()
def loss_of(network, users):
    x, y = map(torch.cat, zip(*users, strict=True))
    return float(ForPfl(network.eval()).loss(x, y))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int)
    rounds, task = parser.parse_args().rounds, get_task(TASK)
    with tempfile.TemporaryDirectory() as folder:
        settings = task.write_demo_data(Path(folder)) | ({"rounds": rounds} if rounds else {})
        began = time.process_time()
        run = fedkg.simulate(TASK, folder, settings=settings)
        ours = time.process_time() - began
    job = plan_job(task, list(run.tables.values()), None, settings=settings)
    users, stage = list(encoded_users(job, run)), job.spec.steps[-1].stage
    began = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        network = train_with_pfl(job, users)
    theirs = time.process_time() - began
    rows = [
        ["fedkg", len(users), stage.total_steps, ours, loss_of(stage.network.module(run.state, 0), users)],
        ["pfl", len(users), stage.total_steps, theirs, loss_of(network, users)],
    ]
    print_table(["", "users", "steps", "CPU s", "the shared model's training loss"], rows)


if __name__ == "__main__":
    main()
