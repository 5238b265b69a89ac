"""Messages to tokens and back, by the model's own chat template. See docs/chat.md."""

from rlkern.models.chat.chat import Chat, Run, Tokens
from rlkern.models.chat.controls import defuse

__all__ = ["Chat", "Run", "Tokens", "defuse"]
