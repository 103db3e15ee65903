"""The neural networks of the learners: architectures, user-supplied modules, flat parameter vectors and loading."""
