"""The runtimes that execute nodes: a discrete-event simulator, a gRPC host, and process and container launchers."""
