# For a 135M model on a CPU. Short instructions are enough, since the cold start teaches the format.
plan_instruction: Plan the research as JSON.
review_instruction: Keep or revise?
answer_instruction: Do the tasks and cite results.
top_k: 1
snippet_words: 12
fetch_words: 24
max_new_tokens: 256
temperature: 0.8
prompts_per_step: 4
group_size: 4
schedule: linear
sft_learning_rate: 3e-4
learning_rate: 5e-6
sft_steps: 32
planner_steps: 6
answerer_steps: 2
