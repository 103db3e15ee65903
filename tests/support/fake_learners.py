"""A learner whose model counts the updates that an exchange applied."""

import time

import numpy as np
import threadpoolctl

from squall_core.interfaces.learner import Learner, LearnerSettings, Snapshot, Update
from squall_core.interfaces.parameter_layout import Layout, Segment


class CountingLearner(Learner):
    """Each update adds 1, so after n rounds the value is n if none was skipped or applied twice."""

    layout = Layout({"values": Segment((1,))})

    def __init__(self, first_update_seconds):
        self._sleep_seconds = first_update_seconds

    def initial(self):
        return np.zeros(1, np.float32)

    def improve(self, shared, steps):
        time.sleep(self._sleep_seconds)
        self._sleep_seconds = 0
        return Update(np.ones(1, np.float32), weight=1)

    def snapshot(self, values):
        return Snapshot({"threads": max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())})

    def model(self, values):
        return {"values": values}


class CountingLearnerSettings(LearnerSettings):
    first_update_seconds: float = 0
    """The wall-clock duration of agent 0's first update."""

    def check(self, task):
        pass

    def build(self, task, agent, seed):
        return CountingLearner(self.first_update_seconds * (agent == 0))
