"""The parameter server of federated learning: it holds the global model and aggregates the agents' updates."""
