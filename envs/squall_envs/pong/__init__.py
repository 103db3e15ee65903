"""A vectorized NumPy implementation of Pong, in the nine variants of the thesis by Pattnaik (2021)."""
