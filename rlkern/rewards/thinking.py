"""Separates a model's reply from the thinking before it."""

import re

_OPENS = re.compile(
    r"<(?:seed:)?think(?:ing)?>|\[THINK\]|<\|begin_of_thought\|>|<\|channel\|?>(?:analysis|thought)"
)
_CLOSES = re.compile(
    r"</(?:seed:)?think(?:ing)?>|\[/THINK\]|<\|end_of_thought\|>|<channel\|>"
    r"|<\|channel\|>final<\|message\|>"
)


def after_thinking(text: str) -> str:
    """What follows the last end of thinking, whose start may have been in the prompt.

    Thinking that never ends leaves nothing.
    """
    reply = _CLOSES.split(text)[-1]
    return "" if _OPENS.search(reply) else reply
