"""The built-in learners: the algorithms with which an agent computes local updates from its data or experience."""
