# Search-R1 at a size that a CPU can train: one short passage a search, after a cold start.
sft_steps: 12
max_steps: 24
prompts_per_step: 4
learning_rate: 1e-5
max_turns: 2
max_new_tokens: 56
top_k: 1
max_observation_tokens: 176
eval_size: 128
