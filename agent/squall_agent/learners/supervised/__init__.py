"""Federated learners for the `dataset` task: linear models, k-means, local regression and torch modules."""
