"""NumPy implementations of the algorithms that both the agents and the parameter server use."""
