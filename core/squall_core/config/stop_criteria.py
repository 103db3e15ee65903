"""The criteria that end a run."""

import math

from squall_core.config.settings import Settings
from squall_core.config.units import Count, Duration


class StopCriteria(Settings):
    """The `stop` section. The run ends as soon as any one criterion is met."""

    steps: Count | None = None
    """The total number of environment steps, summed over all environment instances. For a task without an
    environment, the total number of local updates."""
    rounds: Count | None = None
    """The number of server updates. Without a server, the number of local updates of the fastest agent."""
    time: Duration | None = None
    """The duration of the run. In the simulator it is virtual time."""
    score: float | None = None
    """The target score. A score from episodes counts only after 100 of them. If agents train on different tasks, each
    task must reach it."""

    def compute_progress(self, *, steps: float = 0, rounds: float = 0, seconds: float = 0) -> float:
        """Return the largest used fraction of the limits `steps`, `rounds` and `time`. 1 means reached."""
        return max(
            steps / (self.steps or math.inf), rounds / (self.rounds or math.inf), seconds / (self.time or math.inf)
        )
