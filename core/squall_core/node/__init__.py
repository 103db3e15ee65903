"""The node model: each participant in a run is a state machine without I/O, which a runtime drives.

Start with `base`, which defines the interface, and `names`, which lists the kinds of node.
"""
