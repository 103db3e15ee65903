"""The names of a run's nodes, which are also their addresses in messages. Agents are "agent-0", "agent-1", ..."""

from functools import cache

WORLD = "world"
"""Steps the environment, if all agents act in a shared one."""
PROXY = "proxy"
"""Forwards the messages between agents and the server, and emulates delay, loss and fading."""
MONITOR = "monitor"
"""Coordinates the start and the end of the run, and collects the other nodes' reports and checkpoints."""
SERVER = "server"
"""The parameter server."""
SERVER_INDEX = -1
"""The server's vertex in a graph of agent indices."""

PROXIES = (PROXY, *(f"{PROXY}-{index}" for index in range(1, 16)))
"""A run with n proxies uses the first n names."""
ROLES = (SERVER, PROXY, MONITOR, WORLD)
"""The kinds of node other than agents."""
SERVICES = frozenset((*ROLES, *PROXIES))
"""All names that are not an agent's."""


@cache
def format_agent_name(index: int) -> str:
    """Return the node name of the graph vertex `index`. The cache lets dict lookups match names by identity."""
    return SERVER if index == SERVER_INDEX else f"agent-{index}"


def parse_agent_index(name: str) -> int:
    """Return the graph vertex of an agent's or the server's `name`."""
    return SERVER_INDEX if name == SERVER else int(name.removeprefix("agent-"))


def serialize_node_name(name: str) -> str | int:
    """Return `name` as it appears in stored files: an agent's index, or the name of any other node."""
    return name if name in SERVICES else parse_agent_index(name)
