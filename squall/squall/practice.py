"""Declares the node and the graph edges of Practice.

Practice (Pattnaik) is an auxiliary task for A3C: an extra node trains the policy's encoder to predict the change
between consecutive frames.
"""

from functools import partial

from squall_agent.practice.node import PracticeNode
from squall_core.config.practice import PRACTICE_ROLE, PracticeSettings, get_practice_node_name
from squall_core.errors import BadSetting
from squall_core.interfaces.auxiliary_learner import HasAuxiliaryLearner
from squall_core.interfaces.exchange_settings import BaseExchangeSettings
from squall_core.interfaces.learner import LearnerSettings
from squall_core.interfaces.node_spec import NodeSpec, PlanningContext
from squall_core.node.names import SERVER_INDEX, parse_agent_index
from squall_core.parameter_server.settings import ParameterServerSettings


def get_practice_settings(learner: LearnerSettings) -> PracticeSettings | None:
    return learner.practice if isinstance(learner, HasAuxiliaryLearner) else None


def list_practice_nodes(context: PlanningContext, exchange: BaseExchangeSettings) -> list[NodeSpec]:
    """Return the Practice node, if the learner has one. Raise BadSetting if `exchange` cannot support it."""
    if (settings := get_practice_settings(context.learner)) is None:
        return []
    if not isinstance(exchange, ParameterServerSettings):
        raise BadSetting(
            "kind",
            f"Practice needs a parameter server, but '{exchange.kind}' has none. "
            "Use 'asynchronous' or 'rounds', or remove `learner.practice`.",
        )
    if exchange.updates != "gradients" or exchange.is_analog:
        raise BadSetting(
            "",
            f"Practice needs a digital uplink, local_steps=1 and updates='gradients'; got "
            f"{'an analog' if exchange.is_analog else 'a digital'} uplink, local_steps={exchange.local_steps} "
            f"and updates='{exchange.updates}'. Change those, or remove `learner.practice`.",
        )
    name = get_practice_node_name(context.task.agents)
    index = parse_agent_index(name)
    senders = [SERVER_INDEX, *(range(context.task.agents) if settings.sampling == "shared" else ())]
    edges = [(index, SERVER_INDEX), *((sender, index) for sender in senders)]
    return [NodeSpec(name, PRACTICE_ROLE, partial(PracticeNode, name, settings, exchange.precision), edges=edges)]
