"""`squall sweep`: running experiments over a grid of settings and over seeds."""
