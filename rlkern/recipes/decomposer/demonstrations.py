"""Template-built demonstrations for the cold start. They teach the format, not good research.

They vary in shape and in quality, so that GRPO has something to select. No rubric is used.
"""

import json
import re
from collections import Counter
from collections.abc import Sequence
from itertools import cycle, groupby
from random import Random
from typing import Any

from rlkern.messages import Message
from rlkern.recipes.decomposer.answerer_reward import content_words
from rlkern.recipes.decomposer.answering import Answering
from rlkern.recipes.decomposer.planning import Planning
from rlkern.rewards.plans import Aggregate

_FACETS = {
    "background": ("definition", "history"),
    "methods": ("techniques", "tools"),
    "challenges": ("limitations", "risks"),
    "applications": ("examples", "benefits"),
    "evaluation": ("metrics", "results"),
}
_REVISED = 0.06  # of the reviews; a revision doubles the tokens of an episode
_ANSWERER_EVERY = 3
_STOCK = 0.1  # a phrase that recurs in more of the questions, such as "good choice", is no subject


Demonstration = tuple[str, tuple[Message, ...]]  # a prompt, and the turns that follow it


def _dialogue(prompt: str, *turns: str) -> Demonstration:
    roles = zip(cycle(("assistant", "user")), turns)
    return prompt, tuple({"role": role, "content": text} for role, text in roles)


def _phrases(question: str) -> list[str]:
    """The runs of content words, longest first."""
    words = re.findall(r"\w[\w-]*|[^\w\s]", question)
    runs = [
        list(run)[-4:] for kept, run in groupby(words, lambda w: bool(content_words(w))) if kept
    ]
    return [" ".join(run)[:80] for run in sorted(runs, key=len, reverse=True)] or [question[:80]]


def subjects(questions: Sequence[str]) -> list[list[str]]:
    """What each question is about: its two longest phrases, leaving out stock ones."""
    phrases = {question: _phrases(question) for question in questions}
    counts = Counter(phrase for own in phrases.values() for phrase in set(own))
    most = max(2, _STOCK * len(phrases))
    return [([p for p in phrases[q] if counts[p] <= most] or phrases[q])[:2] for q in questions]


def _plan(phrases: Sequence[str], rng: Random) -> dict[str, Any]:
    nodes = list[dict[str, Any]]()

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


def _review(episode: Planning, phrases: Sequence[str], rng: Random) -> dict[str, Any]:
    labels = list(episode.results(episode.draft.searches)) if episode.draft else []
    fetch = rng.sample(labels, min(len(labels), episode.protocol.max_fetches, rng.randrange(2)))
    if rng.random() > _REVISED:
        return {"action": "keep", "fetch": fetch}
    return {"action": "revise", "fetch": fetch, "plan": _plan(phrases, rng)}


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _findings(episode: Answering, node: Aggregate, rng: Random) -> list[str]:
    """Some of the node's key points, each with a quotation from one of its results."""
    parents = episode.plan.parents[node.id]
    results = episode.planning.results(s for s in episode.plan.searches if s.id in parents)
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
        turns += [turn, str(episode.reply({"role": "assistant", "content": turn}))]
    answer = " ".join(findings[node.id][0] for node in episode.plan.branches)
    return _dialogue(episode.prompt(), *turns, answer)


def demonstrations(episodes: Sequence[Planning], rng: Random) -> list[Demonstration]:
    """One for each new episode, played through it. Every third is an answerer's."""
    about = subjects([episode.row["question"] for episode in episodes])
    drafts = [_compact(_plan(phrases, rng)) for phrases in about]
    messages = Planning.advance(episodes, drafts)
    reviews = [_compact(_review(*both, rng)) for both in zip(episodes, about, strict=True)]
    Planning.advance(episodes, reviews)
    dialogues = zip(episodes, drafts, map(str, messages), reviews, strict=True)
    return [
        _dialogue(episode.prompt(), *turns)
        if number % _ANSWERER_EVERY
        else _answered(Answering(episode), rng)
        for number, (episode, *turns) in enumerate(dialogues, 1)
    ]
