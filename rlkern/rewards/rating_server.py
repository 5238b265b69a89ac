"""Asks an OpenAI-compatible chat server for ratings from 1 to 5, and reads them in its replies."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from pydantic import BaseModel, Field

from rlkern.options import RunError
from rlkern.rewards.service import Endpoint, redacted
from rlkern.rewards.thinking import after_thinking

_REACH = 2000  # characters at each end of a reply that are read
_SCALE = re.compile(
    r"(?i)\(?\b1 ?(?:\([^()\n]{1,30}\) )?(?:to|-|\N{EN DASH}) ?5\b\)?"
    r"|(?<=\d) ?(?:/|out of) ?5(?:\.0)?(?![.]?\d)"
)
_MARKUP = re.compile(r"""(?i)\\boxed|\\text|</?(?:answer|rating|score)>|[][*_`#"{}$]""")
# A rating is one number, and no part of a range, a choice or another scale.
_NUMBER = r"(-?\d++(?:\.\d+)?+)(?! ?(?:[-/,\N{EN DASH}]|or |to |of |out of ) ?\d|%)"
_ENDS = r"(?= *(?:$|[.,;:!()-]|stars?\b|points?\b|because\b|since\b|as\b|for\b|on\b))"
_PLACES = [  # where a rating is looked for, the surest first
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        rf"^ *{_NUMBER}[. ]*\Z",
        rf"\b(?:rating|score|grade|rated?|give)\b[^\d\n.]{{0,40}}?"
        rf"(?<!not )(?<!not a ){_NUMBER}{_ENDS}",
        rf"\A{_NUMBER}(?= *(?:$|[-:,(\N{{EM DASH}}]|\.$|\. (?![\s\S]*^\d\.)))",
        rf"\A\D*(?:\b(?:a|solid|is|be|say) |: ){_NUMBER}{_ENDS}\D*\Z",
    )
]


def read_rating(reply: str) -> float | None:
    """The rating from 1 to 5 that a reply gives after any thinking, if it gives one."""
    text = after_thinking(reply).strip()
    if len(text) > 2 * _REACH:  # cut at spaces, so that no number is cut
        text = f"{text[:_REACH].rpartition(' ')[0]} ... {text[-_REACH:].partition(' ')[2]}"
    text = _SCALE.sub("", _MARKUP.sub("", text)).strip()
    for place in _PLACES:
        if found := place.findall(text):
            return rating if 1 <= (rating := float(found[-1])) <= 5 else None
    return None


class _Message(BaseModel):
    content: str | None = None  # None if the model refused, or only thought


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Reply(BaseModel):
    choices: list[_Choice] = Field(min_length=1)


def _read_reply(reply: bytes) -> float | None:
    choice = _Reply.model_validate_json(reply).choices[0]
    # A reply that was cut off may be thinking that its template opened.
    return None if choice.finish_reason == "length" else read_rating(choice.message.content or "")


class ServerModel:
    """A model at a chat server, with the call of the local ones. A reply with no rating is None."""

    def __init__(self, name: str, request: str, endpoint: Endpoint, workers: int) -> None:
        self.name, self.request, self.endpoint, self.workers = name, request, endpoint, workers

    def _rate(self, *texts: str) -> float | None:
        turn = {"role": "user", "content": self.request.format(*texts)}
        body = {"model": self.name, "messages": [turn], "temperature": 0}
        return self.endpoint.post(body, _read_reply, optional=["temperature"])

    def probe(self, *texts: str) -> None:
        """Raises `RunError` unless the server rates this easy example, in one of three replies."""
        if not any(self._rate(*texts) for _ in range(3)):
            where = f"the {self.endpoint.name} at {redacted(self.endpoint.url)}"
            raise RunError(f"{where} gave no rating from 1 to 5 for a trial question")

    def __call__(self, *columns: Sequence[str]) -> list[float | None]:
        with ThreadPoolExecutor(self.workers) as pool:
            return list(pool.map(self._rate, *columns))
