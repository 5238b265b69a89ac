"""One module a method. Each has `Config`, `EXAMPLE` (its settings without data) and `Recipe`."""

RECIPES = {
    "t2t-grpo": "GRPO on checked maths answers, with T2T length shaping",
    "hybrid-dpo": "DPO on explanations ranked by an NLI model and a verifier",
    "search-r1": "GRPO on rollouts that think, search and answer",
    "decomposer": "GRPO on a planner of research graphs, and then on its answerer",
}
