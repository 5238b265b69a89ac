"""Plays episodes with any sampler. An episode's next turn does not wait for the slowest."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from inspect import iscoroutinefunction
from random import Random
from typing import Any

from rlkern.messages import Message
from rlkern.models.chat import Chat
from rlkern.options import InputError
from rlkern.rollout import tools
from rlkern.rollout.env import Env, Reply
from rlkern.rollout.sampler import Completion, Request, Sampler, Sampling
from rlkern.rollout.user_code import results, user_code


def derived_seed(*key: object) -> int:
    return Random(repr(key)).getrandbits(63)


def _messages(env: Env, reply: Reply) -> list[Message]:
    if isinstance(reply, str):
        return [{"role": "tool" if env.inline else "user", "content": reply}]
    messages = [reply] if isinstance(reply, dict) else reply
    well_formed = isinstance(messages, list | tuple) and all(
        isinstance(m, dict) and "role" in m and isinstance(m.get("content"), str) for m in messages
    )
    if not well_formed:
        raise InputError(
            f"{type(env).__name__}.reply must give text, {{role, content}} messages or None, "
            f"not {reply!r:.60}"
        )
    return list(messages)  # type: ignore[arg-type]


def _gains_from_batches(env: Env) -> bool:
    """Whether many replies take about as long as one, as when they are one request or async.

    Sampling pauses for replies, so such turns are gathered until they are a third of those in
    play. That is by count and not by a clock, so a run repeats exactly.
    """
    batched = any("reply_all" in vars(kind) for kind in type(env).__mro__ if kind is not Env)
    return batched or any(map(iscoroutinefunction, (env.reply, *env.tools)))


@dataclass(frozen=True)
class Runner:
    """Takes turns between a sampler and environments. Use it inside `sampler.loaded()`.

    What the model wrote stays the tokens that it sampled. The environment's text is tokenised
    once, and marked so that it is never trained on.
    """

    chat: Chat
    sampler: Sampler
    sampling: Sampling
    max_new_tokens: int  # in each turn
    max_turns: int = 0  # that get a reply; the model then has one more
    max_tool_tokens: int = 2048
    max_positions: int | None = None  # an episode ends where they run out

    def play(self, envs: Sequence[Env], ended: Callable[[int], None] = lambda count: None) -> None:
        """Fills in each `env.episode`. `ended` hears how many more have ended."""
        if not envs:
            return
        sampling = replace(self.sampling, stop=(*self.sampling.stop, *envs[0].stop))
        ready = [i for i, env in enumerate(envs) if self._fits(len(env.episode.trajectory.prompt))]
        running: set[Any] = set()
        waiting: list[int] = []  # for a reply
        patient = _gains_from_batches(envs[0])
        while ready or running:
            requests: dict[Hashable, Request] = {i: self._request(envs[i]) for i in ready}
            completions: dict[Any, Completion] = self.sampler.advance(requests, sampling)
            running, ready = running.union(ready).difference(completions), []
            for i in sorted(completions):
                self._add_turn(envs[i], completions[i])
                waiting.append(i)
            if patient and 2 * len(waiting) < len(running):
                continue
            with user_code("the environment"):
                replies = self._replies([envs[i] for i in waiting])
            answered = zip(waiting, replies, strict=True)
            ready = [i for i, reply in answered if self._add_reply(envs[i], reply)]
            ended(len(waiting) - len(ready))
            waiting = []

    def _fits(self, length: int) -> bool:
        """Whether the model has a position left to write in."""
        return not self.max_positions or length < self.max_positions

    def _request(self, env: Env) -> Request:
        trajectory = env.episode.trajectory
        context, turn = trajectory.prompt + trajectory.completion, len(trajectory.turns)
        room = self.max_positions - len(context) if self.max_positions else self.max_new_tokens
        env.last_turn = turn >= self.max_turns
        return Request(context, min(self.max_new_tokens, room), derived_seed(env.seed, turn))

    def _add_turn(self, env: Env, completion: Completion) -> None:
        episode, (tokens, logprobs, stop) = env.episode, completion
        context = episode.trajectory.prompt + episode.trajectory.completion
        text = "" if env.inline and episode.messages else self.chat.opening(context)
        text += self.chat.decode(tokens[:-1] if stop == "eos" else tokens)
        episode.trajectory = episode.trajectory.wrote(tokens, text, stop, logprobs)
        if episode.prompt.tools or not (env.inline or type(env) is Env):
            episode.messages.append(self.chat.reply(context, tokens, episode.prompt.tools))
        else:
            episode.messages.append({"role": "assistant", "content": text})

    def _replies(self, envs: Sequence[Env]) -> list[Reply]:
        """Tools answer the turns that call them, and the environments answer the rest."""
        calling, talking = [], []
        for i, env in enumerate(envs):
            message, finished = env.episode.messages[-1], env.episode.trajectory.finished
            if env.tools and (message.get("tool_calls") or message.get("call_error")):
                calling += [i] if finished and not env.last_turn else []
            elif finished or not env.ends_if_cut_off:
                talking.append(i)
        replies: dict[int, Reply] = dict(
            zip(calling, self._tool_results([envs[i] for i in calling]), strict=True)
        )
        for kind in dict.fromkeys(type(envs[i]) for i in talking):
            rows = [i for i in talking if type(envs[i]) is kind]
            turns = [envs[i].episode.messages[-1] for i in rows]
            replies |= zip(rows, kind.reply_all([envs[i] for i in rows], turns), strict=True)
        return [replies.get(i) for i in range(len(envs))]

    def _tool_results(self, envs: Sequence[Env]) -> list[list[Message]]:
        """Async tools run at the same time, over all of these episodes."""
        calls = [env.episode.messages[-1].get("tool_calls", ()) for env in envs]
        started = [
            tools.call(tools.by_name(env.tools), c["function"]["name"], c["function"]["arguments"])
            for env, made in zip(envs, calls, strict=True)
            for c in made
        ]
        outcomes, replies = iter(results(started)), []
        for env, made in zip(envs, calls, strict=True):
            turn, metrics = env.episode.messages[-1], env.episode.metrics
            heads = [
                {"role": "tool", "name": call["function"]["name"]}
                | ({"tool_call_id": call["id"]} if "id" in call else {})
                for call in made
            ]
            found = [next(outcomes) for _ in made]
            if not made:
                heads, found = [{"role": "tool"}], [tools.failure(turn["call_error"])]
            metrics["tools/calls"] += len(found)
            metrics["tools/failures"] += sum(result.failed for result in found)
            texts = [self.chat.shortened(result.text, self.max_tool_tokens) for result in found]
            replies.append([h | {"content": text} for h, text in zip(heads, texts, strict=True)])
        return replies

    def _add_reply(self, env: Env, reply: Reply) -> bool:
        """Whether the model gets another turn."""
        episode, trajectory = env.episode, env.episode.trajectory
        if reply is None or env.last_turn or not (messages := _messages(env, reply)):
            return False
        text = "\n".join(message["content"] for message in messages)
        if env.inline:
            tokens = self.chat.text(text, trusted=True)
        else:
            last = trajectory.completion[-1]
            tokens = self.chat.between(episode.prompt, episode.messages, messages, last_token=last)
        if not self._fits(len(trajectory.prompt) + len(trajectory.completion) + len(tokens)):
            episode.trajectory = replace(trajectory, stop="length")
            return False
        episode.trajectory = trajectory.observed(tokens, text)
        episode.messages += messages
        return True
