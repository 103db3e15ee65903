"""The `dataset` task: federated learning on the user's data, of which each agent holds a private shard."""
