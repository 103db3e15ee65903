"""One node of a Flower run with no training, in Flower's fastest mode: gRPC streams without TLS.

flower_node.py server PORT CLIENTS PARAMETERS ROUNDS    prints JSON: the end time of each round, and the peak RSS in MB
flower_node.py client PORT
"""

import json
import resource
import sys
import time

import flwr
import numpy as np


class EchoClient(flwr.client.NumPyClient):
    def fit(
        self, parameters: list[np.ndarray], config: dict[str, object]
    ) -> tuple[list[np.ndarray], int, dict[str, object]]:
        return parameters, 1, {}


def run_server(address: str, client_count: int, parameter_count: int, round_count: int) -> None:
    round_end_times: list[float] = []
    strategy = flwr.server.strategy.FedAvg(
        fraction_evaluate=0,
        min_fit_clients=client_count,
        min_available_clients=client_count,
        accept_failures=False,
        initial_parameters=flwr.common.ndarrays_to_parameters([np.ones(parameter_count, np.float32)]),
        evaluate_fn=lambda *_: round_end_times.append(time.monotonic()),
    )
    flwr.server.start_server(server_address=address, config=flwr.server.ServerConfig(round_count), strategy=strategy)
    print(json.dumps([round_end_times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024]))


if __name__ == "__main__":
    role, port, *arguments = sys.argv[1:]
    if role == "server":
        run_server(f"127.0.0.1:{port}", *map(int, arguments))
    else:
        flwr.client.start_client(server_address=f"127.0.0.1:{port}", client=EchoClient().to_client(), insecure=True)
