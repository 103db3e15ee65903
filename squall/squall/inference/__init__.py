"""Inference with the trained model of a run that has ended: `squall.load` and `squall eval`."""
