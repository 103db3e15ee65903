"""A minimal push-sum actor-critic in NumPy, with no nodes, messages, validation or metrics: the simulator's baseline.

Each agent has two actions, and its critic is the full Q table. Time is in ticks.
"""

import heapq
import random
from collections.abc import Sequence

import numpy as np

ENV_COUNT = 64


def train_policy(
    transitions: np.ndarray,
    rewards: np.ndarray,
    edges: Sequence[Sequence[int]],
    tick_count: int,
    loss_probability: float,
) -> np.ndarray:
    """Train N agents on ENV_COUNT environments. Return the probability of action 1, [N, S].

    Args:
        transitions: [S, A, S], for S states and A joint actions.
        rewards: [N, S, A].
        edges: The (sender, receiver) pairs of the gossip graph.
        tick_count: The number of steps of each environment.
        loss_probability: The probability that a message is dropped.
    """
    agent_count, state_count, joint_action_count = rewards.shape
    generator, draw_uniform = np.random.default_rng(0), random.Random(0).random
    transition_cdfs, flat_rewards = transitions.reshape(-1, state_count).cumsum(1), rewards.reshape(agent_count, -1)
    action_bits = 2 ** np.arange(agent_count - 1, -1, -1)
    receivers = [[receiver for sender, receiver in edges if sender == agent] for agent in range(agent_count)]
    masses = [np.append(np.zeros(state_count * joint_action_count), 1.0) for _ in range(agent_count)]
    running_sums = [np.zeros_like(mass) for mass in masses]
    last_received = {(sender, receiver): (0.0, running_sums[sender]) for sender, receiver in edges}
    logits, policy = np.zeros((agent_count, state_count)), np.full((agent_count, state_count), 0.5)
    mean_rewards, last_update_ticks = [0.0] * agent_count, [0] * agent_count
    next_event_times = [draw_uniform() for _ in range(agent_count)]
    # The flat (state, joint action) index of each environment at each tick.
    history, states = np.zeros((tick_count, ENV_COUNT), int), generator.integers(state_count, size=ENV_COUNT)
    in_flight: list[tuple[float, float, int, int, np.ndarray]] = []
    for tick in range(tick_count):
        actions = generator.random((agent_count, ENV_COUNT)) < policy[:, states]
        history[tick] = states * joint_action_count + action_bits @ actions
        states = (generator.random((ENV_COUNT, 1)) < transition_cdfs[history[tick]]).argmax(1)
        while in_flight and in_flight[0][0] <= tick:
            _, sent_at, sender, receiver, running_sum = heapq.heappop(in_flight)
            if sent_at > last_received[sender, receiver][0]:
                masses[receiver] += running_sum - last_received[sender, receiver][1]
                last_received[sender, receiver] = sent_at, running_sum
        for agent, mass in enumerate(masses):
            while (now := next_event_times[agent]) < tick + 1:
                next_event_times[agent] += 0.5 + draw_uniform()
                if (start_tick := last_update_ticks[agent]) < tick:
                    last_update_ticks[agent], decay = tick, (1 + tick / 300) ** -0.65
                    indices, q = history[start_tick:tick].ravel(), mass[:-1] / mass[-1]
                    batch_rewards, next_indices = flat_rewards[agent, indices], history[start_tick + 1 : tick + 1]
                    td_errors = batch_rewards - mean_rewards[agent] + q[next_indices.ravel()] - q[indices]
                    learning_rate = min(0.1 * decay, mass[-1] / np.bincount(indices).max())
                    mass[:-1] += learning_rate * np.bincount(indices, td_errors, len(q))
                    mean_rewards[agent] += 0.2 * decay * (batch_rewards.mean() - mean_rewards[agent])
                    q_differences = q[indices | action_bits[agent]] - q[indices & ~action_bits[agent]]
                    state_sums = np.bincount(indices // joint_action_count, q_differences, state_count)
                    gradient = policy[agent] * (1 - policy[agent]) * state_sums
                    logits[agent] = np.clip(logits[agent] + 0.05 * decay * gradient, -6, 6)
                    policy[agent] = 1 / (1 + np.exp(-logits[agent]))
                if mass[-1] >= 0.1:
                    mass /= len(receivers[agent]) + 1
                    running_sums[agent] = running_sums[agent] + mass
                for receiver in receivers[agent]:
                    if draw_uniform() >= loss_probability:
                        heapq.heappush(in_flight, (now + 2 * draw_uniform(), now, agent, receiver, running_sums[agent]))
    return policy
