"""Runs one node over gRPC in this process, for commands such as `squall agent` and `squall join`."""
