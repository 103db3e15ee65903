"""Train RLlib's IMPALA with the thesis's network on squall's Pong. Prints the steps per second.

rllib_impala.py STEPS_PER_UPDATE SECONDS

There is one env runner process, because Pong is cheap to step. The learner runs here, on OMP_NUM_THREADS threads.
"""

import os
import sys

# Ray reads these variables on import. Without the second, it connects to a public address to find its own IP address.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_worker_niceness="0")

import ray
import torch
from pixel_peers import Network, ThroughputMeter, optimize_torch_defaults
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.core import ALL_MODULES, Columns
from ray.rllib.core.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.apis import InferenceOnlyAPI, ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.tune import register_env

from squall_envs.pong.environments import VectorPong
from squall_envs.pong.variants import VARIANT_SETS

HORIZON = 16


class PongModule(TorchRLModule, InferenceOnlyAPI, ValueFunctionAPI):
    """Takes uint8 frames. The value head's parameters are not sent to the env runner."""

    def setup(self) -> None:
        network = Network()
        self.cnn, self.policy, self.value = network.encoder, network.policy, network.value
        self.encode_frames = network.encode_frames

    def get_non_inference_attributes(self) -> list[str]:
        return ["value"]

    def _forward(self, batch: dict, **_: object) -> dict:
        return {Columns.ACTION_DIST_INPUTS: self.policy(self.encode_frames(batch[Columns.OBS]))}

    def _forward_train(self, batch: dict, **_: object) -> dict:
        features = self.encode_frames(batch[Columns.OBS])
        return {Columns.ACTION_DIST_INPUTS: self.policy(features), Columns.EMBEDDINGS: features}

    def compute_values(self, batch: dict, embeddings: torch.Tensor) -> torch.Tensor:
        return self.value(embeddings)[:, 0]


def run_impala(steps_per_update: int, meter: ThroughputMeter) -> None:
    optimize_torch_defaults()
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"  # This affects only the env runner.
    ray.init("local", num_cpus=2, include_dashboard=False, log_to_driver=False)
    register_env("pong", lambda config: VectorPong(config["num_envs"], VARIANT_SETS["easy"]))
    algorithm = (
        IMPALAConfig()
        .environment("pong")
        .env_runners(
            num_env_runners=1,
            num_envs_per_env_runner=steps_per_update // HORIZON,
            rollout_fragment_length=HORIZON,
            gym_env_vectorize_mode="vector_entry_point",
            max_requests_in_flight_per_env_runner=1,
        )
        .learners(num_learners=0)
        # Without a timeout, the learner would busy-wait for the env runner and occupy a core.
        .training(train_batch_size_per_learner=steps_per_update, timeout_s_sampler_manager=0.1)
        .reporting(min_time_s_per_iteration=1)
        .rl_module(rl_module_spec=RLModuleSpec(PongModule))
        .build_algo()
    )
    trained_step_count = 0
    while not trained_step_count or meter.record_steps(trained_step_count):
        metrics = algorithm.train().get("learners", {}).get(ALL_MODULES, {})
        # RLlib also counts each environment's bootstrap observation, which is not a step.
        trained_step_count = metrics.get("num_env_steps_trained_lifetime", 0) * HORIZON // (HORIZON + 1)
    algorithm.stop()
    ray.shutdown()


if __name__ == "__main__":
    meter = ThroughputMeter(float(sys.argv[2]))
    run_impala(int(sys.argv[1]), meter)
    print(meter.compute_rate())
