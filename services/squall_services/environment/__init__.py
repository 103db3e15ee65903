"""The `world` node, which steps the multi-agent environment that all agents share."""
