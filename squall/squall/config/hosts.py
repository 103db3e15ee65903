"""The `hosts` section: the listen and connect addresses of manually started nodes."""

import re
import reprlib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, model_validator

from squall_core.config.settings import Settings, normalize_choice
from squall_core.errors import BadSetting, format_suggestion
from squall_core.node.names import MONITOR, PROXIES, PROXY, SERVER, SERVICES, WORLD, parse_agent_index
from squall_runtime.rpc.address_book import parse_ip

ALL_AGENTS = "agents"
"""The key of `hosts` whose `listen` applies to every agent."""
_SERVICE_PORTS = {MONITOR: 7400, WORLD: 7401, PROXY: 7402, SERVER: 7403}
_SERVICE_PORTS |= {name: 7400 - index for index, name in enumerate(PROXIES) if index}
_FIRST_AGENT_PORT = 7410
_ADDRESS_PATTERN = re.compile(r"([\w.-]+|\[[\w:.%]+\]):(\d{1,5})", re.ASCII)


def validate_address(address: str) -> str:
    if not ((match := _ADDRESS_PATTERN.fullmatch(address)) and 0 < int(match[2]) < 65536):
        raise ValueError(f"invalid address '{address}'. Expected HOST:PORT, such as 127.0.0.1:7400.")
    return address


def get_default_address(node: str) -> str:
    return f"127.0.0.1:{_SERVICE_PORTS.get(node) or _FIRST_AGENT_PORT + parse_agent_index(node)}"


def is_loopback(address: str) -> bool:
    return address.startswith("localhost:") or bool((ip := parse_ip(address.rpartition(":")[0])) and ip.is_loopback)


def _is_wildcard(address: str) -> bool:
    return bool((ip := parse_ip(address.rpartition(":")[0])) and ip.is_unspecified)


Address = Annotated[str, BeforeValidator(str), AfterValidator(validate_address)]


class Host(Settings):
    listen: Address | None = None
    """The HOST:PORT that the node listens on. By default, a port on 127.0.0.1, which other machines cannot reach."""
    address: Address | None = None
    """The HOST:PORT that other nodes connect to. By default, `listen`, or the address from which the node last
    connected to the monitor."""

    @model_validator(mode="after")
    def _reject_wildcard_address(self) -> "Host":
        if self.address and _is_wildcard(self.address):
            raise BadSetting(
                "address", f"cannot connect to the wildcard address {self.address}. Use the machine's hostname or IP."
            )
        return self

    @property
    def connect_address(self) -> str | None:
        return self.address or (self.listen if self.listen and not _is_wildcard(self.listen) else None)


def resolve_host(hosts: Mapping[str, Host], node: str) -> Host:
    """Return the entry of `node`. An agent inherits `listen` from the `agents` entry."""
    host, defaults = hosts.get(node, Host()), None if node in SERVICES else hosts.get(ALL_AGENTS)
    return host.fill_defaults(listen=defaults.listen) if defaults else host


def normalize_node_keys(section: Any, other_keys: tuple[str, ...] = ()) -> dict[str, Any]:
    """Return `section` keyed by canonical node names. A key is an agent (3 or agent-3) or one of `other_keys`."""
    if not isinstance(section or {}, Mapping):
        raise BadSetting(
            "", f"expected a mapping by node name, such as `agent-0: {{...}}`; got {reprlib.repr(section)}."
        )
    normalized: dict[str, Any] = {}
    for raw_key, value in (section or {}).items():
        name = normalize_choice(str(raw_key))
        if (index := name.removeprefix("agent-")).isdecimal():
            name = f"agent-{int(index)}"
        elif name not in other_keys:
            raise BadSetting(str(raw_key), f"unknown node. {format_suggestion(name, ['agent-N', *other_keys])}")
        if name in normalized:
            raise BadSetting(name, "duplicate key. Remove one.")
        normalized[name] = value
    return normalized


def require_agents_exist(names: Iterable[str], agent_count: int, section_key: str) -> None:
    for name in names:
        if name.startswith("agent-") and parse_agent_index(name) >= agent_count:
            raise BadSetting(
                f"{section_key}.{name}",
                f"expected an agent index from 0 to {agent_count - 1}. Increase `agents`, or remove this entry.",
            )
