"""An example of a user's environment. Each terrain has one optimal gear, and an instance observes one terrain."""

import time
from pathlib import Path

import gymnasium
import iniconfig
import numpy as np

GEARS = [int(gear) for _, gear in iniconfig.IniConfig(Path(__file__).with_name("gears.ini"))["gears"].items()]


class Rover(gymnasium.Env):
    in_use = False
    """Whether an instance is open. With `only_one`, a second one raises, as the driver of a physical motor would."""

    def __init__(self, terrain=0, seconds_per_step=0.0, only_one=False):
        if only_one and Rover.in_use:
            raise RuntimeError("the motor is in use")
        Rover.in_use = True
        self.observation_space = gymnasium.spaces.Box(0, 1, (len(GEARS),), np.float32)
        self.action_space = gymnasium.spaces.Discrete(len(GEARS))
        self._terrain, self._seconds_per_step = terrain, seconds_per_step
        self._observation = np.eye(len(GEARS), dtype=np.float32)[terrain]

    def reset(self, *, seed=None, options=None):
        return self._observation, {}

    def step(self, action):
        time.sleep(self._seconds_per_step)
        return self._observation, float(action == GEARS[self._terrain]), False, False, {}

    def close(self):
        Rover.in_use = False


gymnasium.register("Rover-v0", Rover, max_episode_steps=10)
