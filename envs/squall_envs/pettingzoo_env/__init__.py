"""The adapter for multi-agent PettingZoo environments."""
