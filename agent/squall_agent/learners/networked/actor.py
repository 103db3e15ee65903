"""An agent's private Boltzmann (softmax) policy in a finite MDP with S states and A_i local actions."""

from functools import partial

import numpy as np

from squall_agent.learners.networked.update_rules import compute_boltzmann_policy
from squall_core.arrays import Floats, Ints
from squall_core.interfaces.learner import Policy
from squall_core.randomness import sample_categorical
from squall_envs.mdp.base import FiniteTask
from squall_protos.wire_pb2 import Step


class BoltzmannActor:
    """The logit of action b in state s is q(s, b) . theta if the task has actor features q, and else theta[s, b]."""

    def __init__(self, task: FiniteTask, agent: int) -> None:
        self._features = task.get_actor_features(agent)
        table_shape = (task.state_count, task.action_counts[agent])
        self.set_parameters(np.zeros(table_shape if self._features is None else self._features.shape[-1]))

    def set_parameters(self, theta: Floats) -> None:
        """Set `theta`, and recompute the action `probabilities` [S, A_i]."""
        self.theta = theta
        self.probabilities = compute_boltzmann_policy(theta if self._features is None else self._features @ theta)

    def apply_gradient(self, logit_gradient: Floats, bound: float) -> None:
        """Set theta <- clip(theta + g, -bound, bound), with g from `logit_gradient` [S, A_i] by the chain rule."""
        gradient = logit_gradient if self._features is None else np.tensordot(logit_gradient, self._features)
        self.set_parameters(np.clip(self.theta + gradient, -bound, bound))

    def apply_natural_gradient(self, advantages: Floats, bound: float) -> None:
        """Take a natural gradient step, given `advantages` A [S, A_i] that already include the step size.

        For a table the step is theta <- theta + A, so unlikely actions learn as fast as likely ones. Each logit is
        then kept within `bound` of its state's largest. With features, the step is the ordinary gradient, pi A.
        """
        if self._features is None:
            theta = self.theta + advantages
            theta -= theta.max(1, keepdims=True)
            self.set_parameters(np.maximum(theta, -bound, out=theta))
        else:
            self.apply_gradient(self.probabilities * advantages, bound)

    def build_policy(self) -> Policy:
        """Return a sampler of the current policy, which later updates do not affect."""
        cdf = self.probabilities.cumsum(1)
        cdf[:, -1] = 1.0
        return partial(_sample_actions, cdf)


def _sample_actions(cdf: Floats, step: Step, generator: np.random.Generator) -> Ints:
    return sample_categorical(cdf.take(np.frombuffer(step.observation, np.int64), axis=0), generator)
