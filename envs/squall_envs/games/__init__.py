"""Games, in which each agent maximizes its own reward, and exact equilibrium solvers."""
