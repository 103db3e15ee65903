"""Runs a node in real time, connected to its peers by bidirectional gRPC streams with mutual TLS."""
