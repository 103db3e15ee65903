"""The nodes that do not train: the network proxy, the shared environment ("world") and the monitor."""
