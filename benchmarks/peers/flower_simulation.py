"""Flower's faster simulation engine, with 100 clients that return the model unchanged. Prints the rounds per second."""

import statistics
import time
from itertools import pairwise

import flwr
import numpy as np

CLIENT_COUNT, round_end_times = 100, []


class EchoClient(flwr.client.NumPyClient):
    def fit(self, parameters, config):
        return parameters, 1, {}


class TimedFedAvg(flwr.server.strategy.FedAvg):
    def aggregate_fit(self, server_round, results, failures):
        assert len(results) == CLIENT_COUNT
        aggregate = super().aggregate_fit(server_round, results, failures)
        round_end_times.append(time.monotonic())
        return aggregate


initial_parameters = flwr.common.ndarrays_to_parameters([np.zeros(3600, np.float32)])
flwr.simulation.start_simulation(
    client_fn=lambda context: EchoClient().to_client(),
    num_clients=CLIENT_COUNT,
    config=flwr.server.ServerConfig(num_rounds=15),
    strategy=TimedFedAvg(
        fraction_evaluate=0,
        min_fit_clients=CLIENT_COUNT,
        min_available_clients=CLIENT_COUNT,
        initial_parameters=initial_parameters,
    ),
    client_resources={"num_cpus": 1, "num_gpus": 0},
    ray_init_args={"num_cpus": 2, "include_dashboard": False, "log_to_driver": False},
)
print(1 / statistics.median(end - start for start, end in pairwise(round_end_times[2:])))
