"""A lower bound on a round's duration: grpcio, with squall's TLS and options, moves the bytes and NumPy sums them.

bare_rounds.py WORKERS PARAMETERS ROUNDS    prints the median round duration in milliseconds
"""

import asyncio
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from squall_runtime.launchers.local_processes import allocate_addresses
from squall_runtime.rpc import transport
from squall_runtime.rpc.certificates import write_certificates
from squall_runtime.rpc.framing import CHUNK_BYTES


def run_echo_worker(certs_directory: Path, address: str, chunk_count: int) -> None:
    """Receive each model, as `chunk_count` chunks, from the server at `address` and send it back."""

    async def main() -> None:
        credentials = transport.Credentials.load(certs_directory, "agent-0")
        async with transport.create_channel("server", address, credentials) as channel:
            await channel.channel_ready()
            stream = transport.open_stream(channel, "server")
            while (first_chunk := await stream.read()) is not grpc.aio.EOF:
                for chunk in [first_chunk, *[await stream.read() for _ in range(chunk_count - 1)]]:
                    await stream.write(chunk)

    asyncio.run(main())


async def run_server(
    certs_directory: Path, address: str, worker_count: int, model_chunks: list[bytes], round_count: int
) -> float:
    """Return the median round duration in milliseconds. The first fifth of the rounds is warm-up."""
    barrier, round_start_times = asyncio.Barrier(worker_count), []
    chunk_sums = [np.frombuffer(chunk, np.float32).copy() for chunk in model_chunks]

    async def handle_worker(_: str, stream: Any) -> None:
        for _ in range(round_count):
            if await barrier.wait() == 0:
                round_start_times.append(time.perf_counter())
            for chunk in model_chunks:
                await stream.write(chunk)
            for chunk_sum in chunk_sums:
                chunk_sum += np.frombuffer(await stream.read(), np.float32)

    credentials = transport.Credentials.load(certs_directory, "server")
    server = await transport.start_server("server", address, credentials, handle_worker)
    while len(round_start_times) < round_count:
        await asyncio.sleep(0.1)
    await server.stop(grace=30)
    return 1000 * float(np.median(np.diff(round_start_times[round_count // 5 :])))


def main(worker_count: int, parameter_count: int, round_count: int) -> None:
    byte_count = 4 * parameter_count
    model_chunks = [bytes(min(CHUNK_BYTES, byte_count - offset)) for offset in range(0, byte_count, CHUNK_BYTES)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        certs_directory = Path(temporary_directory)
        write_certificates(["server", "agent-0"], certs_directory)
        address = allocate_addresses(["server"])["server"]
        for _ in range(worker_count):
            arguments = certs_directory, address, len(model_chunks)
            multiprocessing.get_context("spawn").Process(target=run_echo_worker, args=arguments, daemon=True).start()
        print(asyncio.run(run_server(certs_directory, address, worker_count, model_chunks, round_count)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
