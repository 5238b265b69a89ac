"""Trajectories of one turn or of several, from any sampler."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from rlkern.models.policy import Policy
from rlkern.models.prefixes import Tokens
from rlkern.models.text import encode_text
from rlkern.rollout.sampler import Request, Sampler, Sampling, decode
from rlkern.rollout.trajectory import Trajectory

# Gets the turn's number and the trajectories that are still going, by their index. Returns what
# the environment says to those that continue.
Respond = Callable[[int, dict[int, Trajectory]], dict[int, str]]


def derived_seed(*key: object) -> int:
    return Random(repr(key)).getrandbits(63)


@dataclass(frozen=True)
class Rollouts:
    """Use it inside `sampler.loaded()`."""

    policy: Policy
    sampler: Sampler
    settings: Sampling
    batch_size: int

    def sample(
        self,
        prompts: Sequence[Tokens],
        seeds: Sequence[int],
        max_tokens: int,
        *,
        stop: tuple[str, ...] = (),
        respond: Respond = lambda turn, going: {},
        chat: bool = False,
    ) -> list[Trajectory]:
        """One trajectory for each prompt, with up to `max_tokens` in each of the model's turns.

        Repeat a prompt to get a group. A trajectory ends where the model's positions run out.
        With `chat`, the environment speaks in a user's turn, and not inside the model's.
        """
        trajectories = [Trajectory(prompt) for prompt in prompts]
        settings, positions = replace(self.settings, stop=stop), self.policy.max_positions
        encode = self.policy.user_turn if chat else partial(encode_text, self.policy.tokenizer)
        for start in range(0, len(prompts), self.batch_size):
            going = dict(enumerate(trajectories[start : start + self.batch_size], start))
            turn = 0
            while going:
                requests = {}
                for i, own in going.items():
                    context = own.prompt + own.completion
                    budget = min(max_tokens, positions - len(context)) if positions else max_tokens
                    if budget > 0:
                        requests[i] = Request(context, budget, derived_seed(seeds[i], turn))
                    else:
                        trajectories[i] = replace(trajectories[i], stop="length")
                if not requests:
                    break
                completions = self.sampler.generate(list(requests.values()), settings)
                for i, (tokens, logprobs, why) in zip(requests, completions, strict=True):
                    text = decode(self.policy, tokens[:-1] if why == "eos" else tokens)
                    trajectories[i] = going[i].wrote(tuple(tokens), text, why, tuple(logprobs))
                replies = respond(turn, {i: trajectories[i] for i in requests})
                going = {
                    i: trajectories[i].observed(encode(text), text) for i, text in replies.items()
                }
                turn += 1
        return trajectories
