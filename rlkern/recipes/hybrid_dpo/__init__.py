"""Hybrid-DPO: sample explanations, rank them by NLI and a verifier, and run DPO on the pairs."""
