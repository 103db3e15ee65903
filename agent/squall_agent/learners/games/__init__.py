"""Tabular learners for matrix games, stochastic games and finite MDPs. The players share no parameters."""
