"""Template-built demonstrations for the cold start. They teach the format, not good research.

They vary in shape and in quality, so that GRPO has something to select. No rubric is used.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import cycle, groupby
from random import Random
from typing import Any

from rlkern.recipes.research.answering import Answering
from rlkern.recipes.research.planning import Planning, plan_prompt
from rlkern.recipes.research.protocol import ProtocolConfig
from rlkern.rewards.answerer import content_words
from rlkern.rewards.plans import Aggregate
from rlkern.rollout.trajectory import Span
from rlkern.train.examples import Example

_FACETS = {
    "background": ("definition", "history"),
    "methods": ("techniques", "tools"),
    "challenges": ("limitations", "risks"),
    "applications": ("examples", "benefits"),
    "evaluation": ("metrics", "results"),
}
_REVISED = 0.06  # of the reviews; a revision doubles the tokens of an episode
_ANSWERER_EVERY = 3


@dataclass(frozen=True)
class Demonstration(Example):
    spans: tuple[Span, ...]


def _dialogue(prompt: str, *turns: str) -> Demonstration:
    return Demonstration(prompt, tuple(map(Span, turns, cycle(("model", "environment")))))


def _phrases(question: str) -> list[str]:
    """The two longest runs of content words."""
    words = re.findall(r"\w[\w-]*|[^\w\s]", question)
    runs = [
        list(run)[-4:] for kept, run in groupby(words, lambda w: bool(content_words(w))) if kept
    ]
    longest = sorted(runs, key=len, reverse=True)[:2]
    return [" ".join(run)[:80] for run in longest] or [question[:80]]


def _plan(question: str, rng: Random) -> dict[str, Any]:
    phrases, nodes = _phrases(question), list[dict[str, Any]]()

    def about(facet: str, chance: float) -> str:
        return f"{facet} of {rng.choice(phrases)}" if rng.random() < chance else facet

    def add(type: str, need: str, **fields: Any) -> str:
        nodes.append({"id": (id := f"N{len(nodes) + 1}"), "type": type, "need": need, **fields})
        return id

    searches = [
        add("search", facet, query=about(facet, 1))
        for facet in rng.sample(list(_FACETS), rng.choice((1, 2, 2, 3)))
    ]
    branches, unused = [], searches
    for left, facet in reversed(list(enumerate(rng.sample(list(_FACETS), rng.choice((1, 2)))))):
        inputs = unused[:1] if left else unused
        inputs = inputs if inputs and rng.random() < 0.6 else searches
        unused = [id for id in unused if id not in inputs]
        branches.append(
            add("aggregate", about(facet, 0.5), key_points=_FACETS[facet], inputs=inputs)
        )
    add("answer", "summary", inputs=branches)
    linked = len(branches) > 1 and rng.random() < 0.25
    edges = [{"source": branches[0], "target": branches[1], "type": "enables"}] if linked else []
    return {"nodes": nodes, "edges": edges}


def _review(question: str, episode: Planning, rng: Random) -> dict[str, Any]:
    labels = list(episode.results(episode.draft.searches)) if episode.draft else []
    fetch = rng.sample(labels, min(len(labels), episode.protocol.max_fetches, rng.randrange(2)))
    if rng.random() > _REVISED:
        return {"action": "keep", "fetch": fetch}
    return {"action": "revise", "fetch": fetch, "plan": _plan(question, rng)}


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _findings(episode: Answering, node: Aggregate, rng: Random) -> list[str]:
    """Some of the node's key points, each with a quotation from one of its results."""
    parents = episode.plan.parents[node.id]
    results = episode.planning.results(own for own in episode.plan.searches if own.id in parents)
    sentences = []
    for point in node.key_points[: rng.randint(1, len(node.key_points))]:
        label = rng.choice(list(results)) if results else None
        words = episode.planning.protocol.shown(results[label]).split()[:20] if label else []
        quoted = f"{' '.join(words).rstrip('.,')} [{label}]" if label else "nothing was found"
        sentences.append(f"On {point}, {quoted}.")
    return sentences


def _answered(episode: Answering, rng: Random) -> Demonstration:
    turns, findings = list[str](), dict[str, list[str]]()
    for wave in episode.plan.waves():
        findings |= {node.id: _findings(episode, node, rng) for node in wave}
        turn = "\n".join(f"{node.id}: {' '.join(findings[node.id])}" for node in wave)
        turns += [turn, str(episode.respond(turn))]
    answer = " ".join(findings[node.id][0] for node in episode.plan.branches)
    return _dialogue(episode.prompt, *turns, answer)


def demonstrations(
    questions: Sequence[str],
    protocol: ProtocolConfig,
    advance: Callable[[Sequence[Planning], Sequence[str]], Sequence[str | None]],
    rng: Random,
) -> list[Demonstration]:
    """One for each question, played through the real environment. Every third is an answerer's."""
    episodes = [Planning(protocol) for _ in questions]
    drafts = [_compact(_plan(question, rng)) for question in questions]
    messages = advance(episodes, drafts)
    reviews = [_compact(_review(q, own, rng)) for q, own in zip(questions, episodes, strict=True)]
    advance(episodes, reviews)
    dialogues = zip(questions, episodes, drafts, map(str, messages), reviews, strict=True)
    return [
        _dialogue(plan_prompt(protocol, question), *turns)
        if number % _ANSWERER_EVERY
        else _answered(Answering(question, episode), rng)
        for number, (question, episode, *turns) in enumerate(dialogues, 1)
    ]
