# DecomposeR's GRPO settings, from its authors' code. The cold start keeps rlkern's own.
# Give --model, --data, a --corpus or --retriever-url, and a --judge that is a strong model.
group_size: 6
learning_rate: 4e-6
beta: 0.001
answerer_beta: 0.005
lora_rank: 64
lora_alpha: 128
max_new_tokens: 1400
top_k: 5
max_fetches: 4
embedding_model: sentence-transformers/all-MiniLM-L6-v2
