"""The parameter-server exchanges: synchronous (FedAvg, FedAdam) and buffered asynchronous (FedBuff, A3C).

An exchange is the protocol by which agents combine their updates. These settings classes select the matching
worker, server and analog channel, which live in packages that must not import one another.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import cast

from squall.practice import get_practice_settings
from squall_agent.exchanges.parameter_server.adaptive_local_steps import AdaptiveWorker
from squall_agent.exchanges.parameter_server.over_the_air import OverTheAirWorker
from squall_agent.exchanges.parameter_server.significance_filter import FilteredWorker
from squall_agent.exchanges.parameter_server.worker import Worker
from squall_core.config.practice import get_practice_node_name
from squall_core.interfaces.analog_channel import AnalogChannel
from squall_core.interfaces.auxiliary_learner import HasEncoder
from squall_core.interfaces.exchange import Exchange, Seat
from squall_core.interfaces.learner import Learner
from squall_core.interfaces.node_spec import BuildContext, NodeSpec, PlanningContext
from squall_core.node.base import Node
from squall_core.node.names import SERVER
from squall_core.node.reporting import ReportingNode
from squall_core.parameter_server.asynchronous import BaseAsynchronousSettings
from squall_core.parameter_server.rounds import ADAPTIVE_LOCAL_STEPS, BaseRoundsSettings
from squall_core.parameter_server.settings import ParameterServerSettings
from squall_core.wireless.fading import RadioSettings
from squall_server.agent_group import AgentGroup
from squall_server.extension import Log, ServerExtension
from squall_server.global_model import GlobalModel
from squall_server.gradient_similarity.tracker import GradientSimilarityTracker
from squall_server.group_multiplexer import GroupMultiplexer
from squall_server.practice_coordinator import PracticeCoordinator
from squall_server.schedulers.adaptive_local_steps import AdaptiveServer
from squall_server.schedulers.asynchronous import AsynchronousServer
from squall_server.schedulers.synchronous import SynchronousServer
from squall_server.uplinks.over_the_air import OverTheAirServer
from squall_services.proxy.over_the_air_channel import OverTheAirChannel


class _ServerExchange(ParameterServerSettings):
    def build(self, seat: Seat) -> Exchange:
        return FilteredWorker(seat, self) if self.significance else Worker(seat, self)

    @abstractmethod
    def build_server(self, context: BuildContext, group: AgentGroup) -> ReportingNode:
        """Build the server of one group of agents."""

    def list_nodes(self, context: PlanningContext) -> list[NodeSpec]:
        return [NodeSpec(SERVER, SERVER, self._build_server_node, is_required=True), *super().list_nodes(context)]

    def _build_server_node(self, context: BuildContext) -> Node:
        if not (groups := context.task.groups):
            return self._build_group_server(context, 0, range(context.task.agents))
        # The multiplexer checkpoints all groups together.
        inner_context = replace(context, reporting=replace(context.reporting, sends_checkpoints=False))
        servers = [
            self._build_group_server(inner_context, index, members) for index, members in enumerate(groups.values())
        ]
        return GroupMultiplexer(servers, groups, context.reporting)

    def _build_group_server(self, context: BuildContext, group_index: int, members: Sequence[int]) -> ReportingNode:
        learner = context.learner.build(context.task, members[0], context.seed)
        build_extensions = partial(self._build_extensions, context, learner)
        return self.build_server(context, AgentGroup(group_index, members, learner, build_extensions))

    def _build_extensions(
        self, context: BuildContext, learner: Learner, model: GlobalModel, log: Log
    ) -> list[ServerExtension]:
        tracker = GradientSimilarityTracker(model.layout.layers, self.analyze_every or 0, log)
        if practice := get_practice_settings(context.learner):
            node_name, encoder_slice = (
                get_practice_node_name(context.task.agents),
                cast(HasEncoder, learner).encoder_slice,
            )
            return [tracker, PracticeCoordinator(practice, node_name, model, encoder_slice, tracker)]
        return [tracker] if self.analyze_every else []


class Rounds(BaseRoundsSettings, _ServerExchange):
    """`exchange: rounds`: synchronous aggregation, as in FedAvg and FedAdam."""

    def build(self, seat: Seat) -> Exchange:
        if self.local_steps == ADAPTIVE_LOCAL_STEPS:
            return AdaptiveWorker(seat, self)
        return OverTheAirWorker(seat, self) if self.is_analog else super().build(seat)

    def build_server(self, context: BuildContext, group: AgentGroup) -> ReportingNode:
        if self.local_steps == ADAPTIVE_LOCAL_STEPS:
            return AdaptiveServer(context, group, self)
        return OverTheAirServer(context, group, self) if self.is_analog else SynchronousServer(context, group, self)

    def build_analog_channel(self, radios: Sequence[RadioSettings], seed: int) -> AnalogChannel:
        return OverTheAirChannel(self.air, radios, seed)


class Asynchronous(BaseAsynchronousSettings, _ServerExchange):
    """`exchange: asynchronous`: buffered asynchronous aggregation, as in FedBuff and A3C."""

    def build_server(self, context: BuildContext, group: AgentGroup) -> ReportingNode:
        return AsynchronousServer(context, group, self)
