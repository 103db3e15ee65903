"""Starts the nodes of a run as local processes or Docker containers, and supervises them."""
