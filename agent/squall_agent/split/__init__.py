"""Split learning and inference (`exchange: split`): one torch model, partitioned across a pipeline of nodes.

The model is a sequence of blocks, and the cuts divide it into stages. Each source agent holds data and a replica of the
first stage, and each later stage runs on one node. Activations travel forward, and gradients or outputs travel back.
"""
