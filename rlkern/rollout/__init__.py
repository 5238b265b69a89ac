"""Trajectories, the sampler and retrieval."""
