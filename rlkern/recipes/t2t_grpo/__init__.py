"""T2T-GRPO: sample a group a problem, check the answers, shape rewards by length, and update."""
