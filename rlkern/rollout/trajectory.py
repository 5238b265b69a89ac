"""What a policy wrote, as the token ids that it sampled. They are never tokenised again."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Trajectory:
    prompt: tuple[int, ...]
    completion: tuple[int, ...]  # with its end-of-sequence token, if it has one
    finished: bool  # false if the token budget cut it off
    text: str
