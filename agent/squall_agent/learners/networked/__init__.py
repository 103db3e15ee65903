"""The networked actor-critic of Lin et al. (2019), for cooperative agents with private rewards.

Each agent fits a critic to its local reward. Averaging the critics across agents yields a critic of the team's mean
reward, with which each agent improves its private actor.
"""
