"""`exchange: none`: independent learners that send no messages. This is the baseline for the other exchanges."""

from typing import Any

import numpy as np

from squall_core.arrays import Floats
from squall_core.graphs import Graph
from squall_core.interfaces.exchange import Exchange, Seat
from squall_core.interfaces.exchange_settings import ExchangeSettings
from squall_core.interfaces.learner import Shared, Update
from squall_core.node.base import Effect, Message, SetTimer


class LocalOnlyExchange(Exchange):
    """Runs a local update at each timer, and adds its change to this agent's copy of the shared vector."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._values = seat.initial.copy()
        self._next_update_at = 0.0

    def on_start(self, now: float) -> list[Effect]:
        return [SetTimer(now + self._seat.next_gap())]

    def on_timer(self, now: float, token: Any) -> list[Effect]:
        self._next_update_at = now + self._seat.next_gap()
        return [self._seat.learn(Shared(self.values(), now))]

    def on_message(self, now: float, message: Message) -> list[Effect]:
        return []

    def on_update(self, now: float, update: Update) -> list[Effect]:
        if update.change is not None:
            self._values += update.change
        return [SetTimer(self._next_update_at)]

    def values(self) -> Floats:
        return self._values.copy()


class LocalOnlySettings(ExchangeSettings):
    """No communication: each agent trains on its local data or experience only."""

    def connect(self, agent_count: int, generator: np.random.Generator) -> Graph:
        return Graph(agent_count, ())

    def build(self, seat: Seat) -> Exchange:
        return LocalOnlyExchange(seat)
