"""Authentication, sender validation and key confidentiality, with node processes on loopback."""

import asyncio
import contextlib
from pathlib import Path

import grpc

import squall
from fake_agents import FakeNode, ProxyFixture, build_probe_message
from squall.planning.loader import load_plan
from squall.planning.stored_settings import compute_fingerprint
from squall_core.node.base import Message
from squall_protos import wire_pb2 as wire
from squall_runtime.rpc import transport
from squall_runtime.rpc.certificates import write_certificates


async def collect_responses(channel, *frames):
    """Send `frames` to the proxy on `channel`, and return the frames received until the stream ends or 3 s elapse."""
    call, responses = transport.open_stream(channel, "proxy"), []
    with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError, TimeoutError):
        async with asyncio.timeout(3):
            for frame in frames:
                await call.write(frame)
            while (frame := await call.read()) is not grpc.aio.EOF:
                responses.append(frame)
    call.cancel()
    return responses


async def assert_unauthenticated_clients_get_no_response(address, credentials, handshake):
    """Connect without TLS, without a client certificate, and with a certificate from another authority."""
    write_certificates(["agent-2"], Path("untrusted"))
    untrusted = transport.Credentials.load(Path("untrusted"), "agent-2")
    options = [("grpc.default_authority", "proxy"), ("grpc.enable_http_proxy", 0)]
    for channel in (
        grpc.aio.insecure_channel(address, options),
        grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(credentials.authority), options),
        transport.create_channel(
            "proxy", address, transport.Credentials(credentials.authority, untrusted.certificate, untrusted.key)
        ),
    ):
        async with channel:
            assert await collect_responses(channel, handshake) == []


async def assert_invalid_frames_get_no_response(address, credentials, handshake):
    oversized_header = wire.Frame(chunked_header=wire.ChunkedMessageHeader(payload_bytes=2**40)).SerializeToString()
    for invalid_frame in (b"\xff\xff\xff", oversized_header, bytes(transport.MAX_FRAME_BYTES + 1)):
        async with transport.create_channel("proxy", address, credentials) as channel:
            await asyncio.sleep(0.2)  # The proxy must first release the previous stream of this agent.
            responses = await collect_responses(channel, handshake, invalid_frame)
            assert len(responses) == 1, "expected only the handshake response"


async def assert_spoofed_messages_are_dropped(agent_0, agent_1):
    send_queue = agent_0.connections.outbound["proxy"].send_queue
    send_queue.put(Message("agent-2", "agent-0", wire.Share(sequence=1)))
    send_queue.put(Message("monitor", "proxy", wire.StopRequest(status=wire.FINISHED)))
    send_queue.put(Message("monitor", "agent-1", wire.StopRequest(status=wire.FINISHED)))
    # The directed ring has no link from agent 1 to agent 0.
    agent_1.connections.send(Message("agent-1", "agent-0", wire.Share(sequence=2)))
    agent_0.connections.send(valid_message := build_probe_message(3, 100))
    await asyncio.sleep(1)
    assert (agent_0.received_messages, agent_1.received_messages) == ([], [valid_message])


def test_proxy_rejects_unauthenticated_clients_invalid_frames_and_spoofed_messages():
    plan = load_plan({"agents": 3, "task": "average", "exchange": {"graph": "ring"}, "network": {"proxy": True}})
    request = wire.HandshakeRequest(instance_id="x", config_fingerprint=compute_fingerprint(plan))
    handshake = wire.Frame(handshake_request=request).SerializeToString()

    async def run_clients(proxy_fixture):
        agent_0, agent_1, agent_2 = (FakeNode(proxy_fixture, name) for name in plan.topology.agents)
        async with proxy_fixture.connect(agent_0, agent_1, agent_2):
            # Once agent 2 disconnects, the proxy accepts any client that authenticates as agent-2.
            agent_2.connections.outbound["proxy"].task.cancel()
            address = proxy_fixture.addresses["proxy"]
            credentials = transport.Credentials.load(proxy_fixture.certs, "agent-2")
            await assert_unauthenticated_clients_get_no_response(address, credentials, handshake)
            await assert_invalid_frames_get_no_response(address, credentials, handshake)
            await assert_spoofed_messages_are_dropped(agent_0, agent_1)

    with ProxyFixture(plan) as proxy_fixture:
        asyncio.run(run_clients(proxy_fixture))
        assert [process.poll() for process in proxy_fixture.processes.values()] == [None, None]
        assert "Traceback" not in (proxy_fixture.directory / "proxy.log").read_text()


def test_private_keys_appear_in_neither_the_run_directory_nor_the_output(capfd):
    result = squall.run("average", on="local", overrides=["agents=2", "stop.rounds=20"])
    file_contents = [path.read_bytes() for path in result.folder.rglob("*") if path.is_file()]
    assert not any(b"PRIVATE KEY" in content for content in [*file_contents, "".join(capfd.readouterr()).encode()])
    assert "KEY" not in repr(transport.Credentials(b"", b"", b"KEY"))
