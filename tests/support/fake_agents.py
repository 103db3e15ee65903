"""Fake agents that send scripted messages through an in-memory proxy or a proxy process."""

import asyncio
import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from commands import SQUALL_COMMAND
from squall.config.yaml_io import to_yaml
from squall.planning.loader import load_plan
from squall.planning.node_factory import build_node
from squall.planning.stored_settings import compute_fingerprint, dump_settings
from squall_core.node.base import Message, SetTimer
from squall_protos import wire_pb2 as wire
from squall_runtime.launchers.local_processes import allocate_addresses
from squall_runtime.rpc.certificates import write_certificates
from squall_runtime.rpc.connection_manager import ConnectionManager
from squall_runtime.rpc.endpoint_config import EndpointConfig
from squall_runtime.rpc.transport import Credentials

# With this offset, the sequence numbers of up to 2**20 probe messages serialize to the same length.
_SEQUENCE_OFFSET = 2**20


def build_pair_plan(network):
    return load_plan({"agents": 2, "task": "average", "network": {"proxy": True} | network, "stop": {"time": "10h"}})


def build_probe_message(index, size):
    """Return a message of `size` bytes from agent 0 to agent 1, with `index` in its sequence number."""
    share = wire.Share(sequence=_SEQUENCE_OFFSET + index)
    return Message("agent-0", "agent-1", share, bytes(size - share.ByteSize()))


def send_through_simulated_proxy(network, count, interval_seconds, size):
    """Send `count` messages of `size` bytes, `interval_seconds` apart, over a link with the settings `network`.

    Return the send times [count], and the message index and time of each arrival [n, 2] in chronological order.
    """
    proxy, send_times = build_node(build_pair_plan(network), "proxy"), interval_seconds * np.arange(count)
    arrivals = [
        (index, effect.at)
        for index, now in enumerate(send_times.tolist())
        for effect in proxy.on_message(now, build_probe_message(index, size))
        if isinstance(effect, SetTimer)
    ]
    return send_times, np.array(sorted(arrivals, key=lambda arrival: arrival[1]))


class FakeNode:
    """The gRPC connections of node `name` to the servers of a ProxyFixture, without the node's logic.

    Received messages are passed to `on_message`, or by default appended to `heard`.
    """

    dataset_statistics = b""

    def __init__(self, proxy_fixture, name, on_message=None):
        plan, self.received_messages = proxy_fixture.plan, []
        self.deliver = on_message or self.received_messages.append
        config = EndpointConfig(
            name=name,
            listen_address=None,
            server_addresses={peer: proxy_fixture.addresses[peer] for peer in plan.topology.list_servers(name)},
            clients=(),
            router=plan.topology.router,
            dependencies=(),
            required_clients=(),
            config_fingerprint=compute_fingerprint(plan),
            credentials=Credentials.load(proxy_fixture.certs, name),
        )
        self.connections = ConnectionManager(config, self, self)
        self.connections.may_read.set()

    def get_clock(self):
        return None

    def on_peer_change(self, peer, is_connected):
        pass

    def on_response(self, peer, response):
        pass


class ProxyFixture:
    """A context manager that runs the monitor and the proxy of `plan` as subprocesses on loopback."""

    def __init__(self, plan):
        self.plan, self.addresses = plan, allocate_addresses(["monitor", "proxy"])

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        self.directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self.certs, experiment_path = self.directory / "certs", self.directory / "experiment.yaml"
        write_certificates(self.plan.topology.nodes, self.certs)
        experiment_path.write_text(to_yaml(dump_settings(self.plan)))
        self.processes = {}
        for role, role_option in (
            ("monitor", f"--out={self.directory}/run"),
            ("proxy", f"--peer=monitor={self.addresses['monitor']}"),
        ):
            options = f"--certs={self.certs}", f"--listen={self.addresses[role]}", role_option
            command = [*SQUALL_COMMAND, role, experiment_path, *options]
            log = self._stack.enter_context((self.directory / f"{role}.log").open("w"))
            self.processes[role] = self._stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            self._stack.callback(self.processes[role].kill)
        return self

    def __exit__(self, *_):
        self._stack.close()

    @contextlib.asynccontextmanager
    async def connect(self, *nodes):
        """Connect the FakeNodes `nodes`, and on exit close them without flushing their send queues."""
        for node in nodes:
            await node.connections.open({})
        try:
            await asyncio.wait_for(asyncio.gather(*(node.connections.all_connected.wait() for node in nodes)), 60)
            await asyncio.sleep(0.2)
            yield
        finally:
            (flush_timeout := asyncio.Event()).set()
            for node in nodes:
                await node.connections.close(False, flush_timeout)


def send_through_real_proxy(network, count, interval_seconds, size, drain_seconds=1.5):
    """Like `send_through_simulated_proxy`, but in real time. Arrivals are recorded for `drain_seconds` more."""
    send_times, arrivals = [], []

    def record_arrival(message):
        arrivals.append((message.body.sequence - _SEQUENCE_OFFSET, time.monotonic()))

    async def send_all(proxy_fixture):
        sender, receiver = FakeNode(proxy_fixture, "agent-0"), FakeNode(proxy_fixture, "agent-1", record_arrival)
        async with proxy_fixture.connect(sender, receiver):
            started_at = time.monotonic()
            for index in range(count):
                # A sender that is behind schedule still yields to the event loop every 64 messages.
                if (wait_seconds := started_at + index * interval_seconds - time.monotonic()) > 0 or index % 64 == 0:
                    await asyncio.sleep(max(wait_seconds, 0))
                send_times.append(time.monotonic())
                sender.connections.send(build_probe_message(index, size))
            await asyncio.sleep(drain_seconds)

    with ProxyFixture(build_pair_plan(network)) as proxy_fixture:
        asyncio.run(send_all(proxy_fixture))
    return np.array(send_times), np.array(arrivals)
