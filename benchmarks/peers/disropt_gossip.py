"""DISROPT's push-sum under mpirun: each rank sends 5 values to two others. Prints the messages per second."""

import time

import numpy as np
from disropt.agents import Agent
from disropt.algorithms.consensus import PushSumConsensus
from mpi4py import MPI

ROUND_COUNT, HOPS = 2000, (1, 3)

communicator = MPI.COMM_WORLD
rank, rank_count = communicator.Get_rank(), communicator.Get_size()
senders, receivers = ([(rank + sign * hop) % rank_count for hop in HOPS] for sign in (-1, 1))
weights = [1 / 3 if other_rank in (rank, *receivers) else 0.0 for other_rank in range(rank_count)]
agent = Agent(in_neighbors=senders, out_neighbors=receivers, out_weights=weights, auto_local=False)
gossip = PushSumConsensus(agent, np.full(5, float(rank)))
communicator.Barrier()
started_at = time.monotonic()
gossip.run(iterations=ROUND_COUNT)
communicator.Barrier()
assert np.allclose(gossip.get_result(), (rank_count - 1) / 2)
if rank == 0:
    print(ROUND_COUNT * rank_count * len(HOPS) / (time.monotonic() - started_at))
