"""transformers causal language models: their head, their tokens and their hidden states."""
