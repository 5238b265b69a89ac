"""One folder a method, with its data, environment, rewards and example."""

# Each one's `module:Recipe`, and a line for --help.
RECIPES = {
    "grpo": ("general:GRPORecipe", "GRPO on your rewards, tools or environment, or on maths"),
    "dpo": ("general:DPORecipe", "DPO on chosen and rejected replies"),
    "sft": ("general:SFTRecipe", "supervised fine-tuning on conversations"),
    "t2t-grpo": ("t2t_grpo.recipe:T2T", "GRPO on checked maths answers, with T2T length shaping"),
    "hybrid-dpo": (
        "hybrid_dpo.recipe:HybridDPO",
        "DPO on explanations ranked by an NLI model and a verifier",
    ),
    "search-r1": ("search_r1.recipe:SearchR1", "GRPO on rollouts that think, search and answer"),
    "decomposer": (
        "decomposer.recipe:DecomposeR",
        "GRPO on a planner of research graphs, and then on its answerer",
    ),
}
