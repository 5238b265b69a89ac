"""Search-R1: GRPO on rollouts that think, search and answer, after a short cold start."""
