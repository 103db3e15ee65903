"""Runs nodes in real time: as local processes, in Docker containers, on a Ray cluster, or started manually."""
