"""Trajectories and the sampler."""

from rlkern.rollout.sampler import Sampling, sample
from rlkern.rollout.trajectory import Trajectory

__all__ = ["Sampling", "Trajectory", "sample"]
