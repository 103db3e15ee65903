"""Generators of small multi-agent MDPs, and reference solutions that share no code with squall.

With S states and N agents that have A1..AN actions, a generator returns `transitions` [S, A1..AN, S] and `rewards`
[N, S, A1..AN].
"""

import numpy as np


def build_dense_mdp(rng, states, actions):
    """Sample all transition rows and rewards independently, so that the MDP has no structure to exploit."""
    transitions = rng.dirichlet(np.full(states, 0.3), (states, *actions))
    return transitions, rng.uniform(0, 4, (len(actions), states, *actions))


def build_sparse_mdp(rng, states, actions):
    """Give each state-action pair two likely successors, and a reward that depends mostly on the state."""
    transitions = np.full((states, np.prod(actions), states), 0.01 / states)
    for row in transitions.reshape(-1, states):
        row[rng.choice(states, 2, replace=False)] += 0.99 * rng.dirichlet([1, 1])
    state_rewards = rng.normal(size=(len(actions), states)).reshape(len(actions), states, *[1] * len(actions))
    rewards = state_rewards + 0.2 * rng.normal(size=(len(actions), states, *actions))
    return transitions.reshape(states, *actions, states), rewards


def build_commons_mdp(rng, states, actions):
    """Build a public goods game: effort has a private cost, and benefits all up to a state-dependent demand."""
    effort = np.stack(np.meshgrid(*(np.linspace(0, 1, count) for count in actions), indexing="ij"))
    demand = rng.uniform(0.2, 0.9, states).reshape(-1, *[1] * len(actions))
    price = rng.uniform(0.6, 1.4, len(actions)).reshape(-1, *[1] * len(actions))
    rewards = -(price * effort)[:, None] - 2.0 * np.maximum(demand - effort.mean(0), 0)
    return rng.dirichlet(np.ones(states), (states, *actions)), rewards


def build_ladder_mdp(rng, states, actions):
    """Build a chain in which costly effort moves toward the last state, where only agent 0 is rewarded."""
    effort = np.stack(np.meshgrid(*(rng.permutation(count) / (count - 1) for count in actions), indexing="ij"))
    advance_probability = 0.1 + 0.75 * effort.mean(0)
    transitions = np.zeros((states, *actions, states))
    for state in range(states):
        transitions[state, ..., min(state + 1, states - 1)] += advance_probability
        transitions[state, ..., max(state - 1, 0)] += 1 - advance_probability
    rewards = np.repeat(-0.3 * effort[:, None], states, axis=1)
    rewards[0, -1] += 2.0 * len(actions)
    return transitions, rewards


def build_lock_mdp(rng, states, actions):
    """Build a combination lock: one joint action per state advances. All others reward 0.05 and reset to state 0."""
    transitions = np.zeros((states, *actions, states))
    transitions[..., 0] = 1
    rewards = np.full((len(actions), states, *actions), 0.05)
    for state in range(states - 1):
        advancing_pair = (state, *(rng.integers(count) for count in actions))
        transitions[advancing_pair] = 0.05 * np.eye(states)[0] + 0.95 * np.eye(states)[state + 1]
        rewards[(slice(None), *advancing_pair)] = 0
    rewards[:, -1] = 4.0 * states
    return transitions, rewards


def save_mdp(path, transitions, rewards, **extra_arrays):
    """Write the arrays to the .npz file `path`, and return the `task` section that loads it."""
    np.savez(path, transitions=transitions, rewards=rewards, **extra_arrays)
    return {"kind": "table", "file": str(path)}


def compute_joint_policy(policy):
    """Return the joint action probabilities [S, A1..AN] of `policy`, one [S, Ai] table per agent."""
    letters = "abcdefghij"[: len(policy)]
    return np.einsum(",".join(f"s{letter}" for letter in letters) + f"->s{letters}", *policy)


def evaluate_policy(transitions, rewards, policy):
    """Return the gain, the stationary distribution [S] and Q [S, A1..AN], by solving the Poisson equation."""
    states, team_rewards, joint_policy = len(transitions), rewards.mean(0), compute_joint_policy(policy)
    chain = (joint_policy[..., None] * transitions).reshape(states, -1, states).sum(1)
    expected_rewards = (joint_policy * team_rewards).reshape(states, -1).sum(1)
    stationary = np.linalg.solve((np.eye(states) - chain + 1).T, np.ones(states))
    gain = stationary @ expected_rewards
    value = np.linalg.solve(np.eye(states) - chain + stationary, expected_rewards - gain)
    return gain, stationary, team_rewards - gain + transitions @ value


def build_uniform_policy(transitions):
    return [np.full((len(transitions), count), 1 / count) for count in transitions.shape[1:-1]]


def compute_gradient_ascent_gain(transitions, rewards, iterations=3000):
    """Return the gain that softmax policy gradient reaches from the uniform policy, with exact gradients."""
    policy = build_uniform_policy(transitions)
    logits = [np.zeros_like(table) for table in policy]
    for _ in range(iterations):
        gain, stationary, q = evaluate_policy(transitions, rewards, policy)
        weighted_q = compute_joint_policy(policy) * q
        gradients = []
        for agent, table in enumerate(policy):
            marginal_q = np.moveaxis(weighted_q, agent + 1, 1).reshape(*table.shape, -1).sum(-1)
            gradients.append(stationary[:, None] * (marginal_q - table * marginal_q.sum(1, keepdims=True)))
        learning_rate = 0.05 / (max(np.abs(gradient).max() for gradient in gradients) + 1e-300)
        logits = [
            np.clip(logit + learning_rate * gradient, -12, 12)
            for logit, gradient in zip(logits, gradients, strict=True)
        ]
        policy = [np.exp(logit) / np.exp(logit).sum(1, keepdims=True) for logit in logits]
    return gain


def solve_critic_fixed_point(transitions, rewards, features):
    """Return the linear critic's TD fixed point under the uniform policy (Lin et al., 2019, Theorem 1)."""
    gain, stationary, _ = evaluate_policy(transitions, rewards, build_uniform_policy(transitions))
    states, feature_count = len(transitions), features.shape[-1]
    joint_action_count = transitions[0, ..., 0].size
    pair_chain = np.repeat(transitions.reshape(-1, states), joint_action_count, axis=1) / joint_action_count
    phi = features.reshape(-1, feature_count)
    occupancy = np.diag(np.repeat(stationary, joint_action_count) / joint_action_count)
    matrix = phi.T @ occupancy @ (phi - pair_chain @ phi)
    return np.linalg.solve(matrix, phi.T @ occupancy @ (rewards.mean(0).ravel() - gain))
