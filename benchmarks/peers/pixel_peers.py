"""Peers that train the thesis's network on squall's Pong, and ALE's Pong with no training. Prints the steps per second.

pixel_peers.py sb3|hogwild|ale STEPS_PER_UPDATE SECONDS
"""

import sys
import time
from functools import partial

import gymnasium
import numpy as np
import torch
from torch import nn

from squall_envs.pong.environments import Pong, VectorPong
from squall_envs.pong.variants import VARIANT_SETS

WARM_UP_SECONDS = 3


class ThroughputMeter:
    """Measures the steps per second over `duration_seconds`, after a warm-up."""

    def __init__(self, duration_seconds: float) -> None:
        self.duration_seconds, self.samples = duration_seconds, []

    def record_steps(self, total_step_count: int) -> bool:
        """Record `total_step_count` between two updates. Return whether the measurement continues."""
        self.samples.append((time.monotonic(), total_step_count))
        return self.samples[-1][0] - self.samples[0][0] < WARM_UP_SECONDS + self.duration_seconds

    def compute_rate(self) -> float:
        first, *_, last = (sample for sample in self.samples if sample[0] - self.samples[0][0] >= WARM_UP_SECONDS)
        return (last[1] - first[1]) / (last[0] - first[0])


def build_encoder() -> nn.Module:
    layers = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 64, 3)
    return nn.Sequential(*(module for layer in layers for module in (layer, nn.ReLU(inplace=True))), nn.Flatten())


def run_sb3_a2c(steps_per_update: int, meter: ThroughputMeter) -> None:
    """Run A2C in its fastest configuration: two threads, one large vector environment and channels-last tensors."""
    from stable_baselines3 import A2C
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
    from stable_baselines3.common.vec_env import DummyVecEnv

    class PongVecEnv(DummyVecEnv):
        def __init__(self, env_count: int) -> None:
            super().__init__([Pong] * env_count)
            self.vector_env = VectorPong(env_count, VARIANT_SETS["easy"])

        def reset(self) -> np.ndarray:
            return self.vector_env.reset(seed=0)[0]

        def step_wait(self) -> tuple:
            frames, rewards, terminated, truncated, _ = self.vector_env.step(self.actions)
            return frames, rewards, terminated | truncated, [{} for _ in rewards]

    class CnnFeaturesExtractor(BaseFeaturesExtractor):
        def __init__(self, space: gymnasium.Space) -> None:
            super().__init__(space, 3136)
            self.layers = build_encoder().to(memory_format=torch.channels_last)

        def forward(self, frames: torch.Tensor) -> torch.Tensor:
            return self.layers(frames)

    class StopCallback(BaseCallback):
        should_continue = True

        def _on_rollout_start(self) -> None:
            self.should_continue = meter.record_steps(self.model.num_timesteps)

        def _on_step(self) -> bool:
            return self.should_continue

    torch.set_num_threads(2)
    torch.distributions.Distribution.set_default_validate_args(False)
    network_kwargs = {
        "features_extractor_class": CnnFeaturesExtractor,
        "net_arch": {"pi": [512], "vf": [512]},
        "activation_fn": nn.ReLU,
        "ortho_init": False,
    }
    optimizer_kwargs = {"optimizer_class": torch.optim.Adam, "optimizer_kwargs": {"fused": True}}
    model = A2C(
        "CnnPolicy",
        PongVecEnv(steps_per_update // 4),
        n_steps=4,
        device="cpu",
        policy_kwargs=network_kwargs | optimizer_kwargs,
    )
    model.learn(10**9, StopCallback())


class Network(nn.Module):
    """The thesis's network: a convolutional encoder with a policy head and a value head."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = build_encoder().to(memory_format=torch.channels_last)
        self.policy, self.value = (
            nn.Sequential(nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, size)) for size in (3, 1)
        )

    def encode_frames(self, frames: np.ndarray | torch.Tensor) -> torch.Tensor:
        return self.encoder(torch.as_tensor(frames).contiguous(memory_format=torch.channels_last) / 255)


def optimize_torch_defaults() -> None:
    """Enable fused Adam and disable the validation of distributions, for peers that have no setting for them."""
    torch.optim.Adam = partial(torch.optim.Adam, fused=True)
    torch.distributions.Distribution.set_default_validate_args(False)


def run_hogwild_worker(shared_network: Network, steps_per_update: int, step_count: torch.Tensor) -> None:
    torch.set_num_threads(1)
    network, envs = Network(), VectorPong(steps_per_update // 4, VARIANT_SETS["easy"])
    optimizer = torch.optim.Adam(shared_network.parameters(), fused=True)
    frames = envs.reset()[0]
    while True:
        network.load_state_dict(shared_network.state_dict())
        observations, actions, rewards = [], [], []
        with torch.no_grad():
            for _ in range(4):
                observations.append(frames)
                actions.append(torch.multinomial(network.policy(network.encode_frames(frames)).softmax(1), 1))
                frames, reward, terminated, _, _ = envs.step(actions[-1].numpy().ravel())
                rewards.append(torch.tensor(np.stack((reward, ~terminated))).float())
            returns = [network.value(network.encode_frames(frames))[:, 0]]
        for reward, not_done in reversed(rewards):
            returns.insert(0, reward + 0.99 * not_done * returns[0])
        features = network.encode_frames(np.concatenate(observations))
        log_probs = network.policy(features).log_softmax(1)
        advantage = torch.cat(returns[:-1]) - network.value(features)[:, 0]
        loss = advantage**2 - log_probs.gather(1, torch.cat(actions))[:, 0] * advantage.detach()
        gradients = torch.autograd.grad(
            (loss + 0.01 * (log_probs.exp() * log_probs).sum(1)).mean(), list(network.parameters())
        )
        for parameter, gradient in zip(shared_network.parameters(), gradients, strict=True):
            parameter.grad = gradient
        nn.utils.clip_grad_norm_(shared_network.parameters(), 0.5)
        optimizer.step()
        step_count += steps_per_update


def run_hogwild(steps_per_update: int, meter: ThroughputMeter) -> None:
    """Run two processes that update one model in shared memory, with no network transport."""
    shared_network, step_counts = Network().share_memory(), torch.zeros(2, dtype=torch.long).share_memory_()
    for step_count in step_counts:
        torch.multiprocessing.get_context("spawn").Process(
            target=run_hogwild_worker, args=(shared_network, steps_per_update, step_count), daemon=True
        ).start()
    while not step_counts.all() or meter.record_steps(int(step_counts.sum())):
        time.sleep(0.05)


def run_ale(_: int, meter: ThroughputMeter) -> None:
    import ale_py

    gymnasium.register_envs(ale_py)
    env = gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ALE/Pong-v5", frameskip=1))
    env, step_count = gymnasium.wrappers.FrameStackObservation(env, 4), 0
    env.reset(seed=0)
    while meter.record_steps(step_count := step_count + 1):
        if any(env.step(step_count % 6)[2:4]):
            env.reset()


if __name__ == "__main__":
    meter = ThroughputMeter(float(sys.argv[3]))
    {"sb3": run_sb3_a2c, "hogwild": run_hogwild, "ale": run_ale}[sys.argv[1]](int(sys.argv[2]), meter)
    print(meter.compute_rate())
