"""Finds the user code, data files and pip requirements that an experiment depends on."""
