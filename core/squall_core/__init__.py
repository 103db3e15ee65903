"""The code that all of squall's packages share: interfaces, the node model, settings, graphs and wireless models."""
