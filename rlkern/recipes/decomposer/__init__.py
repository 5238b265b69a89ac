"""DecomposeR: a cold start, then GRPO on research plans, then GRPO on carrying them out."""
