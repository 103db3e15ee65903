"""Runs a plan in the deterministic discrete-event simulator."""
