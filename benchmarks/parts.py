"""CPU time of the trainer's own parts, at a usual size and at ten times that, without imports.

python -m benchmarks.parts [NAME ...]
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoTokenizer

from rlkern.messages import Prompt
from rlkern.models.batching import packed_batches
from rlkern.models.chat import Chat
from rlkern.models.loading import DEFAULT_MODEL
from rlkern.recipes.decomposer.planner_reward import planner_rewards
from rlkern.recipes.decomposer.similarity import Rubric
from rlkern.recipes.hybrid_dpo.questions import Question
from rlkern.recipes.hybrid_dpo.ranking import Candidate, Group, Ranker
from rlkern.retrieval import Passage
from rlkern.retrieval.local import BM25Retriever
from rlkern.rewards import search_reward
from rlkern.rewards.embeddings import Embedder
from rlkern.rewards.explanations import Signals
from rlkern.rewards.plans import parse_plan
from rlkern.rollout.trajectory import Trajectory
from rlkern.train.checkpoints import Checkpoints, Position
from rlkern.train.folder import Folder
from rlkern.train.ranks import Ranks

Timed = Callable[[], Any]
RANDOM = random.Random(0)
WORDS = ["".join(RANDOM.choices("abcdefghilmnoprstu", k=4)) for _ in range(20_000)]


def text(words: int) -> str:
    return " ".join(RANDOM.choices(WORDS, k=words))


def prompts(count: int) -> Timed:
    chat, asked = (
        Chat(AutoTokenizer.from_pretrained(DEFAULT_MODEL)),
        [Prompt.of(text(50)) for _ in range(count)],
    )
    return lambda: [chat.prompts(asked[i : i + 1024]) for i in range(0, count, 1024)]


def pairs(count: int) -> Timed:
    """Ranks three candidates a question, and packs the pairs into micro-batches."""

    def group() -> Group:
        start = Trajectory(tuple(RANDOM.choices(range(50), k=60)))
        own = [start.wrote(tuple(RANDOM.choices(range(50), k=60)), text(9), "eos") for _ in "abc"]
        signals = [Signals(*(RANDOM.random() for _ in range(4)), 9) for _ in own]
        return Group(Question("", "", "", "", ()), list(map(Candidate, own, signals)))

    def build() -> Any:
        found = Ranker("additive", 0.05, balance=True).add(groups).pairs
        units = [
            [c.trajectory.prompt + c.trajectory.completion for c in both] for _, *both in found
        ]
        return list(packed_batches(units, 8192, ()))

    groups = [group() for _ in range(count)]
    return build


def bm25(count: int) -> Timed:
    """Builds the index and runs 1,000 searches."""
    passages, queries = (
        [Passage(str(i), "", text(100)) for i in range(count)],
        [text(8) for _ in range(1000)],
    )
    return lambda: BM25Retriever(passages).search(queries, 3)


def tags(count: int) -> Timed:
    units = ("<think>", "</answer>", "<information>", "<think>a</think><search>b</search>", "<")
    return lambda: [search_reward(unit * (count // len(unit)), "b") for unit in units]


def plans(count: int) -> Timed:
    """Parses and scores plans of seven nodes against five rubrics, with the real encoder."""

    def plan() -> str:
        nodes = [
            {"id": f"S{i}", "type": "search", "need": text(3), "query": text(5)} for i in range(4)
        ]
        for i in (0, 2):
            own = {"key_points": [text(2), text(2)], "inputs": [f"S{i}", f"S{i + 1}"]}
            nodes.append({"id": f"A{i}", "type": "aggregate", "need": text(3), **own})
        nodes.append({"id": "F", "type": "answer", "need": "all", "inputs": ["A0", "A2"]})
        return json.dumps({"nodes": nodes, "edges": []})

    embed = Embedder("sentence-transformers/all-MiniLM-L6-v2", torch.device("cpu"))
    texts, rubrics = [plan() for _ in range(count)], [Rubric(text(12)) for _ in range(5)]
    return lambda: planner_rewards(list(map(parse_plan, texts)), [rubrics] * count, embed)


def checkpoint(megabytes: int) -> Timed:
    """Saves and loads. The time that the disk takes is not counted."""
    tensors = {str(i): torch.randn(2_500_000) for i in range(megabytes // 10)}

    def both() -> None:
        with tempfile.TemporaryDirectory() as folder:
            checkpoints = Checkpoints(Folder(Ranks(), folder, resume=False))
            checkpoints.save(Position(0, 1), tensors)
            checkpoints.load(0, 1, tensors)

    return both


CASES: dict[str, tuple[Callable[[int], Timed], int, str]] = {
    "prompts": (prompts, 7_500, "prompts"),
    "pairs": (pairs, 5_000, "questions"),
    "bm25": (bm25, 10_000, "passages"),
    "tags": (tags, 100_000, "characters"),
    "plans": (plans, 48, "plans"),
    "checkpoint": (checkpoint, 300, "MB"),
}

if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        case, usual, unit = CASES[name]
        case(10)()  # for what is imported on first use
        for size in (usual, 10 * usual):
            timed, start = case(size), time.process_time()
            timed()
            print(f"{name:11}{size:10,} {unit:11}{time.process_time() - start:6.2f} s", flush=True)
