"""A scripted Pong policy: random-shooting planning on copies of the game, with no knowledge of future serves."""

import copy

import numpy as np

PLAN_COUNT, HORIZON = 256, 18


def run_episode(games, generator):
    """Play one episode of `games`, a PongPhysics with a batch size of 1, and return its total reward."""
    total_reward, best_plan = 0.0, np.zeros(HORIZON, int)
    while True:
        random_actions = generator.integers(3, size=(PLAN_COUNT, HORIZON))
        plans = np.repeat(random_actions, generator.integers(1, 3), 1)[:, :HORIZON]
        # Half of the plans are mutations of the best one so far.
        keep_mask = generator.random((PLAN_COUNT // 2, HORIZON)) < 0.75
        plans[: PLAN_COUNT // 2] = np.where(keep_mask, best_plan, plans[: PLAN_COUNT // 2])
        plans[0] = best_plan
        best_plan = plans[_evaluate_plans(games, plans, generator).argmax()]
        rewards, terminated = games.step(best_plan[:1])
        total_reward, best_plan = total_reward + rewards[0], np.append(best_plan[1:], 0)
        if terminated[0]:
            return total_reward


def _evaluate_plans(games, plans, generator):
    """Return the discounted return of each of `plans` [PLAN_COUNT, HORIZON] until the current rally ends."""
    rollouts = copy.copy(games)
    for name, value in vars(games).items():
        if isinstance(value, np.ndarray):
            setattr(rollouts, name, np.repeat(value, len(plans), 0))
    rollouts.generator, rollouts.points = generator, 0 * rollouts.points
    returns, is_same_rally = np.zeros(len(plans)), np.ones(len(plans), bool)
    for step, actions in enumerate(plans.T):
        frames = rollouts.rally_frames.copy()
        returns += 0.9**step * rollouts.step(actions)[0] * is_same_rally
        is_same_rally &= rollouts.rally_frames > frames
        if step and not is_same_rally.any():
            break
    return returns
