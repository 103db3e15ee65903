"""The overhead of plugins: copies of squall's components, loaded as user modules, compared with the built-in ones."""

import inspect
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from measure import Row, format_median

from squall.planning.loader import load_plan
from squall.simulation.event_driven import Simulation
from squall_agent.exchanges.gossip import push_sum
from squall_agent.learners import constant
from squall_core.wireless import power_control
from squall_envs import average

TRIAL_COUNT = 7
MAX_TIME_RATIO = 1.05  # Allows for measurement noise.
SETTINGS_SOURCE = """
import squall
from squall_core.graphs import ExponentialGraph

import custom_power_control, custom_push_sum


class Gossip(squall.GossipSettings):
    def build(self, seat):
        return custom_push_sum.FaultTolerantPushSum(seat, self)


class PowerControl(squall.PowerControlSettings):
    def build(self):
        return custom_power_control.PowerControl()


class Graph(ExponentialGraph):
    pass


class MessageLoss(squall.LinkFaultSettings):
    def build(self, route):
        draw_uniform = route.stream("loss").random
        return lambda now, size: () if draw_uniform() < 0.2 else (now,)
"""


def write_plugin_modules() -> None:
    """Write copies of squall's modules, and settings classes that select them, to the working directory."""
    for module in push_sum, constant, average, power_control:
        source = inspect.getsource(module).replace(average.__name__, "custom_average")
        # A power-control plugin must subclass squall's class.
        source = source.replace("class PowerControl:", "import squall\nclass PowerControl(squall.PowerControl):")
        Path(f"custom_{module.__name__.rpartition('.')[2]}.py").write_text(source)
    Path("custom_settings.py").write_text(SETTINGS_SOURCE)


def time_experiment(experiment: dict[str, Any]) -> tuple[float, float]:
    """Return the CPU seconds to load, validate and simulate `experiment`, and its score."""
    records: list[Any] = []
    started_at = time.process_time()
    Simulation(load_plan(experiment), records.append).run()
    return time.process_time() - started_at, records[-1].summary["score"]


def compare_with_builtin(label: str, plugin_experiment: dict[str, Any], builtin_experiment: dict[str, Any]) -> Row:
    plugin_times, builtin_times = [], []
    for _ in range(TRIAL_COUNT):
        plugin_seconds, plugin_score = time_experiment(plugin_experiment)
        builtin_seconds, builtin_score = time_experiment(builtin_experiment)
        assert plugin_score == builtin_score, f"the same code gave different scores: {plugin_score}, {builtin_score}"
        plugin_times.append(plugin_seconds)
        builtin_times.append(builtin_seconds)
    ratio = statistics.median(plugin / builtin for plugin, builtin in zip(plugin_times, builtin_times, strict=True))
    return Row(
        label,
        format_median(plugin_times, "s"),
        f"built-in: {format_median(builtin_times, 's')}",
        f"time ratio {ratio:.2f}, target at most {MAX_TIME_RATIO:g}",
        ratio <= MAX_TIME_RATIO,
    )


def benchmark_plugins() -> Iterator[Row]:
    write_plugin_modules()
    base_experiment = {"agents": 16, "task": {"kind": "average", "size": 100}}
    gossip_experiment = base_experiment | {"network": {"loss": "20%"}, "stop": {"rounds": 1000}}
    plugins = {
        "task": {"kind": "custom_average:AverageSettings", "size": 100},
        "learner": "custom_constant:ConstantLearnerSettings",
        "exchange": {"kind": "custom_settings:Gossip", "graph": "custom_settings:Graph"},
        "network": {"faults": "custom_settings:MessageLoss"},
    }
    label = "Custom task, learner, gossip rule, graph and link fault"
    yield compare_with_builtin(label, gossip_experiment | plugins, gossip_experiment)
    analog_experiment = base_experiment | {"exchange": {"kind": "rounds", "air": {}}, "stop": {"rounds": 100}}
    plugins = {"exchange": {"kind": "rounds", "air": {"power_control": "custom_settings:PowerControl"}}}
    yield compare_with_builtin("Custom power-control rule", analog_experiment | plugins, analog_experiment)
