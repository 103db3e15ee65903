"""Turns an experiment into a validated plan, and builds nodes from the plan."""
