"""Finite multi-agent MDPs, and an exact solver for the small ones."""
