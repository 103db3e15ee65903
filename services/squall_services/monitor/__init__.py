"""The `monitor` node, which collects metrics and checkpoints from all other nodes and coordinates shutdown."""
