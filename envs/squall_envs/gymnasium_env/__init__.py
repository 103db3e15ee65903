"""The adapter for single-agent Gymnasium environments."""
