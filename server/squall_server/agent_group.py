"""The agents that one parameter server serves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from squall_core.interfaces.learner import Learner
from squall_server.extension import Log, ServerExtension
from squall_server.global_model import GlobalModel


@dataclass(frozen=True)
class AgentGroup:
    """A group of agents that train one global model. Most runs have a single group."""

    index: int
    members: Sequence[int]
    """The indices of the group's agents."""
    learner: Learner
    """Supplies the parameter layout and the initial values, and exports the model. The server never trains it."""
    build_extensions: Callable[[GlobalModel, Log], Sequence[ServerExtension]]
