"""Train Sample Factory's APPO with the thesis's network on squall's Pong. Prints the steps per second.

sample-factory/.venv/bin/python sample_factory_appo.py STEPS_PER_UPDATE SECONDS

Serial mode alternates rollouts and updates on OMP_NUM_THREADS threads, which suits a cheap environment.
"""
# ruff: noqa: E402

import sys
import tempfile

import gymnasium
import numpy as np
import torch
from pixel_peers import Network, ThroughputMeter, optimize_torch_defaults

# Recent torch has no TorchScript, which Sample Factory applies to a few small functions on import.
torch.jit.script = lambda function: function

from sample_factory.algo.runners.runner import AlgoObserver, Runner
from sample_factory.algo.utils.context import global_model_factory
from sample_factory.algo.utils.make_env import BatchedListToDictWrapper
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.model.actor_critic import ActorCriticSharedWeights
from sample_factory.model.encoder import Encoder
from sample_factory.train import make_runner
from sample_factory.utils.typing import Config

from squall_envs.pong.environments import VectorPong
from squall_envs.pong.variants import VARIANT_SETS

HORIZON = 8
# Since Gymnasium 1, a wrapper no longer forwards the attributes of the wrapped environment.
BatchedListToDictWrapper.num_agents = property(lambda wrapper: wrapper.env.num_agents)


class PongMultiAgentEnv(gymnasium.Env):
    """A vector environment in the form that Sample Factory expects: one agent per sub-environment."""

    def __init__(self, name: str, config: Config, *_: object) -> None:
        self.num_agents = config.batch_size // HORIZON
        self.vector_env = VectorPong(self.num_agents, VARIANT_SETS["easy"])
        self.observation_space = gymnasium.spaces.Dict(obs=self.vector_env.single_observation_space)
        self.action_space = self.vector_env.single_action_space

    def reset(self, **_: object) -> tuple:
        return {"obs": self.vector_env.reset(seed=0)[0]}, {}

    def step(self, actions: np.ndarray) -> tuple:
        frames, *outcome = self.vector_env.step(actions)
        return {"obs": frames}, *outcome


class CnnEncoder(Encoder):
    def __init__(self, config: Config, space: gymnasium.Space) -> None:
        super().__init__(config)
        network = Network()
        self.layers, self.encode_frames = network.encoder, network.encode_frames

    def forward(self, observations: dict) -> torch.Tensor:
        return self.encode_frames(observations["obs"])

    def get_out_size(self) -> int:
        return 3136

    def type_for_input_tensor(self, name: str) -> torch.dtype:
        return torch.uint8


def build_actor_critic(config: Config, *spaces: gymnasium.Space) -> ActorCriticSharedWeights:
    """Return Sample Factory's model with its linear heads replaced by the thesis's two heads."""
    model, network = ActorCriticSharedWeights(global_model_factory(), *spaces, config), Network()
    model.action_parameterization.distribution_linear, model.critic_linear = network.policy, network.value
    return model


def run_appo(steps_per_update: int, meter: ThroughputMeter) -> None:
    class StopObserver(AlgoObserver):
        def on_training_step(self, runner: Runner, update_count: int) -> None:
            if not meter.record_steps(update_count * steps_per_update):
                runner.cfg.train_for_env_steps = 0

    optimize_torch_defaults()
    register_env("pong", PongMultiAgentEnv)
    global_model_factory().register_encoder_factory(CnnEncoder)
    global_model_factory().register_actor_critic_factory(build_actor_critic)
    with tempfile.TemporaryDirectory() as train_directory:
        arguments = (
            f"--env=pong --train_dir={train_directory} --device=cpu --batch_size={steps_per_update} "
            f"--rollout={HORIZON} --serial_mode=True --async_rl=False --batched_sampling=True --num_workers=1 "
            "--num_envs_per_worker=1 --worker_num_splits=1 --use_rnn=False --normalize_input=False "
            "--decorrelate_envs_on_one_worker=False --set_workers_cpu_affinity=False --with_wandb=False "
            "--policy_initialization=torch_default --decorrelate_experience_max_seconds=0"
        ).split()
        runner = make_runner(parse_full_cfg(parse_sf_args(arguments)[0], arguments))[1]
        runner.register_observer(StopObserver())
        if runner.init() or runner.run():
            sys.exit("Sample Factory failed.")


if __name__ == "__main__":
    meter = ThroughputMeter(float(sys.argv[2]))
    run_appo(int(sys.argv[1]), meter)
    print(meter.compute_rate())
