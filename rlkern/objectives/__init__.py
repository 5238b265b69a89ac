"""Every RL formula, in plain PyTorch."""
