"""The agent's side of each exchange: the protocol that schedules local updates and combines them across agents."""
