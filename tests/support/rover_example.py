"""The location and the optimal policy of the user environment that docs/devices.md shows."""

from project_paths import SUPPORT_DIRECTORY

ROVER_DIRECTORY = SUPPORT_DIRECTORY / "rover"
OPTIMAL_GEARS = [3, 0, 4, 1, 2]
"""The optimal action, by terrain index."""
