"""The agent node, its learners, and the agent's side of each exchange (the protocol that combines agents' updates)."""
