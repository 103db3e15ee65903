"""The settings of Practice (Pattnaik, 2021), an auxiliary task for A3C on images.

An additional node trains a network to predict the difference between consecutive frames. Its encoder initializes the
workers' first convolutions, and it then periodically sends the parameter server a gradient for those layers.
"""

from typing import Literal

from pydantic import Field

from squall_core.config.settings import Settings
from squall_core.config.units import Count
from squall_core.node.names import format_agent_name

PRACTICE_ROLE = "practice"
"""The node's role, which is also its key in summary.json and similarity.jsonl."""
PRETRAINING_REQUEST_ID = 0
"""The `TrainRequest.request_id` that asks for pretrained encoder weights instead of a gradient."""


class SimilarityGateSettings(Settings):
    """A Practice gradient is applied only if its mean similarity to the workers' gradients is at least `least`."""

    measure: Literal["linear", "rbf", "linear-unbiased", "rbf-unbiased", "cosine"] = "linear-unbiased"
    """The similarity measure: centered kernel alignment (CKA) with the named kernel, or cosine similarity."""
    least: float = Field(0.1, ge=-1, le=1)
    """The minimum mean similarity to the workers' gradients at which a Practice gradient is applied."""


class PracticeSettings(Settings):
    """The `learner.practice` section. The defaults follow Pattnaik's thesis."""

    sampling: Literal["global", "shared"] = "global"
    """The source of Practice's transitions. With `global` it collects them itself, on all tasks, with the server's
    policy. With `shared` the workers send theirs."""
    initial: int = Field(100_000, ge=0)
    """The number of environment steps with random actions on which Practice pretrains before the workers start."""
    every: Count = 500
    """The number of server updates between two Practice gradients."""
    steps: Count = 10_000
    """With `sampling: global`, the number of environment steps that Practice trains on before each gradient."""
    batch: Count = Field(64, le=4096)
    """The batch size in transitions. With `sampling: shared`, each worker sends one batch per update."""
    learning_rate: float = Field(1e-5, gt=0)
    """The learning rate of Practice's own optimizer."""
    replay: int = Field(0, ge=0)
    """The capacity of the replay buffer in transitions. With 0 there is no buffer, and each transition is used once."""
    gate: SimilarityGateSettings | None = None
    """Discards Practice gradients that are dissimilar to the workers' gradients. By default, all are applied."""


def get_practice_node_name(task_agent_count: int) -> str:
    """Return the Practice node's name: that of one more agent, numbered after the task's agents."""
    return format_agent_name(task_agent_count)
