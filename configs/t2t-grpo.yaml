# T2T-GRPO (arXiv 2602.04265). The shaping follows public implementations of the paper. Its
# training settings were not available, so the rest are common choices for maths with a 3B or 4B model.
# That fits one 80 GB GPU; docs/sampling.md has what larger models need.
alpha: 0.2
min_length: 0
group_size: 8
prompts_per_step: 128
max_new_tokens: 4096
learning_rate: 1e-6
gradient_checkpointing: true
