"""A task that takes several turns, and the record of one episode of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from rlkern.messages import Message, Prompt
from rlkern.models.chat import Chat
from rlkern.rollout.trajectory import Trajectory
from rlkern.rollout.user_code import results

Reply = str | Sequence[Message] | None


@dataclass
class Episode:
    """What happened in one episode, and how it was scored.

    An `Env` or a reward function may add to `metrics`, which are logged as means, and to `log`,
    which is written beside the completion. Nothing reads either of them back.
    """

    prompt: Prompt
    trajectory: Trajectory  # its tokens
    messages: list[Message] = field(default_factory=list)  # all that follows the prompt
    reward: float | None = None  # None leaves it out of training
    correct: bool | None = None  # where the task has right and wrong answers
    rewards: dict[str, float] = field(default_factory=dict)  # each function's, before its weight
    metrics: dict[str, float] = field(default_factory=dict)
    log: dict[str, Any] = field(default_factory=dict)

    def record(self) -> dict[str, Any]:
        """For samples.jsonl and the held-out results."""
        record = {"prompt": self.prompt.written, "completion": self.trajectory.text}
        if len(self.trajectory.spans) > 1:
            record["spans"] = [span._asdict() for span in self.trajectory.spans]
        return record | self.log


class Env:
    """One episode of a task: a prompt, tools, and a reply to each of the model's turns.

    The trainer makes one from a row of the data for each episode, and one to check the row, so
    keep the constructor cheap. Reward functions get the finished ones as `environments`.
    """

    tools: Sequence[Callable[..., Any]] = ()  # functions or methods that the model may call
    stop: tuple[str, ...] = ()  # texts that end a turn
    inline = False  # if true, a reply is text inside the model's turn, and not a message
    ends_if_cut_off = False  # if true, a turn that runs out of tokens ends the episode unread

    episode: Episode  # set before the first turn
    seed: int  # of this episode: draw any random numbers from it, so that a run can resume
    chat: Chat  # the model's chat format, for counting or cutting tokens
    last_turn = False  # true once the turns have run out, so that no reply will be shown

    def __init__(self, row: dict[str, Any]) -> None:
        self.row = row

    def prompt(self) -> str | list[Message] | None:
        """What the model sees first. It must depend on the row alone. None takes the row's."""
        return None

    def reply(self, message: Message) -> Reply:
        """Answers a turn that calls no tool: a user's text, messages, or None to end the episode.

        It may be async.
        """
        return None

    @classmethod
    def reply_all(cls, envs: Sequence[Self], messages: Sequence[Message]) -> Sequence[Reply]:
        """Answers the turns that ended together. Override it to send one request for them all."""
        return results([env.reply(message) for env, message in zip(envs, messages, strict=True)])
