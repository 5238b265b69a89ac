"""Environments, trajectories and the samplers."""
