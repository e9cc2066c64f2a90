"""One round of Flower's SecAgg+ on noised updates, in this process, with no Ray and no socket. Prints JSON.

Flower's pins clash with fedkg's, so `secure_sum.py --flower PYTHON` runs this in an environment of its own.
"""

import json
import os
import sys
import time

os.environ |= {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1", "FLWR_LOG_LEVEL": "ERROR"}

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters
from flwr.common.secure_aggregation import secaggplus_constants as secaggplus
from flwr.compat.common import recorddict_compat as compat
from flwr.server import LegacyContext
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import FedAvg
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.supercore.differential_privacy import add_gaussian_noise_inplace
from flwr.supercore.task_identity import TaskIdentity

DEVIATION = 0.01


def context_of(node: int) -> Context:
    return Context(run_id=1, node_id=node, node_config={}, state=RecordDict(), run_config={})


class Clients:
    """Stands where Flower's grid would, and times the clients."""

    def __init__(self, count: int, update: np.ndarray) -> None:
        self.contexts = {node: context_of(node) for node in range(2, 2 + count)}
        self.update = update
        self.seconds, self.sent = 0.0, 0

    def train(self, message: Message, _: Context) -> Message:
        add_gaussian_noise_inplace(noised := [self.update.copy()], DEVIATION)
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(noised), 1000, {})
        return Message(compat.fitres_to_recorddict(result, keep_input=True), reply_to=message)

    def send_and_receive(self, messages: list[Message], timeout: float | None = None) -> list[Message]:
        replies = []
        for message in messages:
            # On a network each client would get a copy of its own, and the mod changes it.
            records = message.content.config_records.items()
            message.content = RecordDict(
                {**message.content, **{name: ConfigRecord(dict(r)) for name, r in records}}
            )
            began = time.process_time()
            replies.append(secaggplus_mod(message, self.contexts[message.metadata.dst_node_id], self.train))
            self.seconds += time.process_time() - began
            answer = replies[-1].content.config_records[secaggplus.RECORD_KEY_CONFIGS]
            self.sent += sum(map(len, answer.get(secaggplus.Key.MASKED_PARAMETERS, [])))
        return replies


def main(silos: int, params: int) -> None:
    TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1
    update = np.random.default_rng(0).normal(size=params).astype(np.float32)
    clients = Clients(silos, update)
    server = LegacyContext(context_of(1), strategy=FedAvg())
    for node in clients.contexts:
        server.client_manager.register(GridClientProxy(node, clients, 1))
    server.state[MAIN_CONFIGS_RECORD] = ConfigRecord({Key.CURRENT_ROUND: 1})
    server.state[MAIN_PARAMS_RECORD] = compat.parameters_to_arrayrecord(
        ndarrays_to_parameters([update[:1]]), True
    )
    began = time.process_time()
    SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=0.67)(clients, server)
    seconds = time.process_time() - began
    assert np.allclose(server.state[MAIN_PARAMS_RECORD].to_numpy_ndarrays()[0], update, atol=10 * DEVIATION)
    figures = {
        "whole_release_cpu_s": clients.seconds / silos,
        "whole_sum_cpu_s": seconds - clients.seconds,
        "bytes_per_param": clients.sent / silos / params,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
