"""Plain grpcio: a sender, a relay and a receiver in separate processes, with one 80-byte message per write.

Prints the messages per second.
"""

import asyncio
import multiprocessing
import time
from multiprocessing.connection import Connection

import grpc

MESSAGE_COUNT, METHOD = 30_000, "/Relay/Pass"


def run_server(next_port: int | None, pipe: Connection) -> None:
    """Relay messages to `next_port`, or receive them if it is None. Send the listening port through `pipe`."""

    async def receive_messages(messages, context) -> bytes:
        arrival_times = [time.monotonic() async for _ in messages]
        return str((len(arrival_times) - 1) / (arrival_times[-1] - arrival_times[0])).encode()

    async def forward_messages(messages, context) -> bytes:
        return await send_messages(next_port, messages)

    async def main() -> None:
        handler = grpc.stream_unary_rpc_method_handler(forward_messages if next_port else receive_messages)
        server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Relay", {"Pass": handler})])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        pipe.send(port)
        await server.wait_for_termination()

    asyncio.run(main())


async def send_messages(port: int, messages) -> bytes:
    async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        return await channel.stream_unary(METHOD)(messages)


if __name__ == "__main__":
    spawn_context, last_port = multiprocessing.get_context("spawn"), None
    for _ in ("receiver", "relay"):
        parent_pipe, child_pipe = spawn_context.Pipe()
        spawn_context.Process(target=run_server, args=(last_port, child_pipe), daemon=True).start()
        last_port = parent_pipe.recv()
    print(asyncio.run(send_messages(last_port, iter([bytes(80)] * MESSAGE_COUNT))).decode())
