# Search-R1 with GRPO (arXiv 2505.15117), from the authors' code. The batch is rlkern's choice.
group_size: 5
prompts_per_step: 64
learning_rate: 5e-7
epsilon: 0.2
beta: 0.001
entropy_coef: 0.001
temperature: 1.0
max_turns: 4
top_k: 3
max_new_tokens: 500
max_observation_tokens: 500
format_weight: 0.2
retrieval_weight: 0.0
