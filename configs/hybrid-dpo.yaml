# Hybrid-DPO (arXiv 2605.04539), from the authors' code. The data needs an explanation column for
# the SFT stage, whose length is rlkern's choice. LoRA's dropout of 0.05 is left out.
group_size: 3
temperature: 0.7
top_p: 0.9
max_new_tokens: 300
reward: auto
min_gap: 0.05
balance: false
sft_weight: 0
sft_epochs: 1
beta: 0.1
learning_rate: 5e-5
epochs: 5
lora_rank: 16
lora_alpha: 32
