"""Train agents across networks that delay, lose and fade.

import squall
result = squall.run("microgrid")
actions = squall.load(result.folder).predict([0, 1, 2], agent=0)
"""

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

from squall_envs.pong.variants import register_envs

if TYPE_CHECKING:
    from squall.exchanges import Asynchronous as Asynchronous, Rounds as Rounds
    from squall.inference.evaluation import Evaluation as Evaluation, evaluate as evaluate
    from squall.inference.model import Model as Model, load as load
    from squall.report.compare import compare as compare
    from squall.run_directory.results import Result as Result, RunFailed as RunFailed
    from squall.runner import resume as resume, run as run
    from squall.sweeps.runner import sweep as sweep
    from squall_agent.exchanges.gossip.base import Gossip as Gossip, GossipSettings as GossipSettings
    from squall_core.config.units import Duration as Duration, Probability as Probability
    from squall_core.errors import BadInput as BadInput, BadSetting as BadSetting
    from squall_core.graphs import Graph as Graph, GraphSettings as GraphSettings
    from squall_core.interfaces.aggregator import Aggregator as Aggregator
    from squall_core.interfaces.environment import Environment as Environment, Outcome as Outcome, View as View
    from squall_core.interfaces.exchange import Exchange as Exchange, Seat as Seat
    from squall_core.interfaces.exchange_settings import ExchangeSettings as ExchangeSettings
    from squall_core.interfaces.learner import (
        Learner as Learner,
        LearnerSettings as LearnerSettings,
        Shared as Shared,
        Snapshot as Snapshot,
        Update as Update,
    )
    from squall_core.interfaces.parameter_layout import Layout as Layout, Segment as Segment
    from squall_core.interfaces.task import (
        SharedTask as SharedTask,
        SharedTaskSettings as SharedTaskSettings,
        Task as Task,
        TaskSettings as TaskSettings,
    )
    from squall_core.node.base import Message as Message, SetTimer as SetTimer
    from squall_core.randomness import stream as stream
    from squall_core.wireless.power_control import (
        Bids as Bids,
        Fading as Fading,
        PowerControl as PowerControl,
        PowerControlSettings as PowerControlSettings,
    )
    from squall_protos.wire_pb2 import Share as Share, Step as Step
    from squall_services.proxy.impairments import Route as Route
    from squall_services.proxy.settings import LinkFaultSettings as LinkFaultSettings

# Gymnasium is optional and slow to import, so the Pong environments are registered only once it is imported.
wrapt.register_post_import_hook(lambda gymnasium: register_envs(), "gymnasium")

# Exports are imported on first access, which keeps the startup of the CLI fast.
_EXPORTS_BY_MODULE = {
    "squall.exchanges": ["Asynchronous", "Rounds"],
    "squall.inference.evaluation": ["Evaluation", "evaluate"],
    "squall.inference.model": ["Model", "load"],
    "squall.report.compare": ["compare"],
    "squall.run_directory.results": ["Result", "RunFailed"],
    "squall.runner": ["resume", "run"],
    "squall.sweeps.runner": ["sweep"],
    "squall_agent.exchanges.gossip.base": ["Gossip", "GossipSettings"],
    "squall_core.config.units": ["Duration", "Probability"],
    "squall_core.errors": ["BadInput", "BadSetting"],
    "squall_core.graphs": ["Graph", "GraphSettings"],
    "squall_core.interfaces.aggregator": ["Aggregator"],
    "squall_core.interfaces.environment": ["Environment", "Outcome", "View"],
    "squall_core.interfaces.exchange": ["Exchange", "Seat"],
    "squall_core.interfaces.exchange_settings": ["ExchangeSettings"],
    "squall_core.interfaces.learner": ["Learner", "LearnerSettings", "Shared", "Snapshot", "Update"],
    "squall_core.interfaces.parameter_layout": ["Layout", "Segment"],
    "squall_core.interfaces.task": ["SharedTask", "SharedTaskSettings", "Task", "TaskSettings"],
    "squall_core.node.base": ["Message", "SetTimer"],
    "squall_core.randomness": ["stream"],
    "squall_core.wireless.power_control": ["Bids", "Fading", "PowerControl", "PowerControlSettings"],
    "squall_protos.wire_pb2": ["Share", "Step"],
    "squall_services.proxy.impairments": ["Route"],
    "squall_services.proxy.settings": ["LinkFaultSettings"],
}
__all__ = sorted(name for names in _EXPORTS_BY_MODULE.values() for name in names)


def __getattr__(name: str) -> Any:
    for module_name, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(module_name), name)
    raise AttributeError(f"module 'squall' has no attribute '{name}'")


def __dir__() -> list[str]:
    return __all__
