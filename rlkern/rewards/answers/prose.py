"""Finds the values in a text, and which of them are offered together."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rlkern.rewards.answers.forms import Form
from rlkern.rewards.answers.notation import FUNCTIONS, depths, is_word
from rlkern.rewards.answers.units import NUMBER_WORD, QUALIFIERS, belongs_to_number

CORRECTION = re.compile(
    r"(?i)\b(?:oops|wait|actually|rather|sorry|correction|mistake|wrong|incorrect"
    r"|I mean|no|not right)\b"
)
DENIAL = re.compile(r"(?i)(?:\b(?:not|never|cannot|than)|n't)(?: be| equal(?: to)?)? ?$")
_CONTRAST = re.compile(r"(?i)(?:(?:[,(;]|\band|\bbut) ?not|rather than|instead of) ?$")
_DOUBT = r"or|maybe|perhaps|possibly|alternatively|could|might|may|或者?"
_FILLER = r"it|is|be|also|else|even|the|answer|about|but|though|although|just|well|as|option|that"
_ALTERNATIVE = re.compile(
    rf"(?P<unit>(?:\w+ ){{0,2}}?)(?:(?:{_FILLER}) )*(?:{_DOUBT}) (?:(?:{_DOUBT}|{_FILLER}) )*"
)
_TOKEN = re.compile(
    r"(?P<maths>\\begin\{(?P<name>\w+)\}.*?\\end\{(?P=name)\}|\\[a-zA-Z]+|\\[{}|]"
    r"|(?:\d|[.,:](?=\d))+|(?<=\d) : (?=\d)|!(?= ?[-+/=}])|[-+*/^_=<>|%()\[\]{}€£¥₹¢])"
    r"|(?P<letters>[ap]\.m\b|[a-zA-Z]+(?:'[a-z]+)?)|(?P<space>[ &])|.",
    re.DOTALL,
)
_OPTION = re.compile(
    r"\([A-Ja-j]\)|(?<![\w\\'])(?:[B-HJ]|[AI](?! (?!is\b|or\b|and\b|because\b)[a-z]))(?![\w'])\)?"
)
_SPELT = re.compile(
    rf"(?i)\b(?!one\b(?! hundred| thousand)){NUMBER_WORD}"
    rf"(?:[ -](?:(?:hundred|thousand|million|billion)(?: and)?"
    rf"|{NUMBER_WORD}|thirds|fourths|fifths))*"
)
_CIRCUMSTANCE = re.compile(
    r"(?: (?!(?:so|then|and|which|is|are)\b)[a-z]+){0,8}"
    r" (?:in|for|after|per|of|during|over)(?: the)?(?: last| first)? "
)
_ASIDE = re.compile(
    rf"(?<=[\w%}}]) \((?!{_DOUBT})(?:[^()]*(?<![\\a-z])[a-z]{{3}}[^()]*|(?<=\d \()[-+*/=\d .]+)\)"
    r"(?=[.,;]| [a-z]{2}|\n|$)"
)


class Mention(NamedTuple):
    """A value in a text."""

    start: int
    end: int
    value: str
    name: str = ""  # the x of `x = 5`


def _is_maths(token: re.Match[str], run: str) -> bool:
    """Whether a token goes on with the expression `run`, or starts one if that is empty."""
    if token["maths"] or token["space"]:
        return True
    before, after = run.rstrip(), token.string[token.end() : token.end() + 3]
    if run.count("{") > run.count("}"):
        return True
    if not (letters := token["letters"]):
        return token[0] in ",;" and depths(" " + run)[-1] > 0
    if before and before[-1] not in "(=" and belongs_to_number(letters):
        return True
    if "." in letters or letters in ("infinity", "inf"):
        return True
    if re.fullmatch(QUALIFIERS, letters) and letters not in ("or", "not", "plus", "minus"):
        return bool(before)
    beside_operator = before.endswith(("+", "=", "^", "/")) or re.match(r"[\^_]| ?[+=] ", after)
    if letters in ("a", "A", "I"):  # English words, unless they stand in a formula
        return bool(beside_operator or run[-1:].isdigit() or not re.match(r" [a-z\d]", after))
    if not before and len(letters) > 1 and re.match(r" \d", after):  # a word of any language
        return bool(re.fullmatch(FUNCTIONS, letters))
    return not (is_word(letters) or "'" in letters) or bool(len(letters) == 2 and beside_operator)


def _runs(text: str) -> Iterator[tuple[int, int]]:
    start = 0
    for token in _TOKEN.finditer(text):
        if not _is_maths(token, text[start : token.start()].lstrip()):
            yield start, token.start()
            start = token.end()
    yield start, len(text)


def expressions(text: str, gold: Form) -> list[Mention]:
    """Each stretch of maths between the words of a text that is without markup."""
    mentions = []
    for start, end in _runs(text):
        run = text[start:end]
        value = re.sub(r"^(?:[ &)\]*>_,:]|\.(?!\d)|-(?= *$))+|[ (\[*_,/-]+$", "", run)
        # A lone variable is more often the question's unknown than its answer.
        wanted_letters = gold.text.isalpha() and value.isalpha()
        if not (wanted_letters or re.search(r"\d|\\[a-z]|pi|inf|[a-zA-Z)] ?[-+*/^=<>]", value)):
            continue
        start += run.index(value)
        end = start + len(value)
        if (unclosed := depths(value)[-1]) > 0:
            value = value.removeprefix("(")
        elif unclosed < 0:
            value = value.removesuffix(")")
        if "\\begin" not in value:
            value = value.replace("&", "")
        # In a sentence, the m of `12m` or of `3/4 m` is a unit.
        value = re.sub(r"^((?:[\d.,/{} ]|\\sqrt|\\frac|\\pi )+)([mgshL])$", r"\1\\text{ \2}", value)
        if re.match("!" if "!" in gold.text else "! [a-z]", text[end : end + 3]):
            value += "!"
        name = value.partition("=")[0].strip() if "=" in value else ""
        mentions.append(Mention(start, end, value, name))
    return mentions


def options(text: str) -> list[Mention]:
    """Each letter that can name a multiple-choice option."""
    return [Mention(*found.span(), found[0]) for found in _OPTION.finditer(text)]


def spelt_numbers(text: str) -> list[Mention]:
    """Numbers in words, but for `one`, which is more often a pronoun."""
    return [Mention(*found.span(), found[0]) for found in _SPELT.finditer(text)]


def without_asides(text: str) -> str:
    """Drops remarks in brackets, such as `(after 3 steps)`, unless they hold the only number."""
    rest = _ASIDE.sub("", text)
    return rest if re.search(r"\d", rest) else text


def link(text: str, left: Mention, right: Mention, gold: Form) -> str | None:
    """The word that joins two neighbours into one answer: a list, or else a hedge."""
    gap = text[left.end : right.start]
    if len(gap) > 80 or CORRECTION.search(gap):
        return None
    starts_line = (side.start == 0 or text[side.start - 1] == "\n" for side in (left, right))
    if _OPTION.fullmatch(left.value) and _OPTION.fullmatch(right.value) and all(starts_line):
        return " or "  # the question's own list of options
    words = "".join(f"{word} " for word in re.findall(r"(?<![\\\w])\w+", gap.lower()))
    same_unknown = left.name.partition("_")[0] == right.name.partition("_")[0] or not right.name
    if found := _ALTERNATIVE.fullmatch(words):
        # `2x = 8, or x = 4` and `120 minutes, or 2 hours` say one thing twice.
        units = [re.search(r"(?:(?<=[\d ])[a-z]{2,}|%)$|$", side.value) for side in (left, right)]
        same_unit = len({unit[0].rstrip("s") for unit in units if unit and unit[0]}) < 2
        same_unit &= right.value.endswith("%") == left.value.endswith("%")
        certain = words == found["unit"] + "or "
        restated = certain and not (same_unknown and same_unit) and not gold.several
        return None if restated else " or "
    if words not in ("", "and ", "to ", "和 ") or re.search(r"[.:=]|\\approx|arrow|\\implies", gap):
        return None
    if gold.several:
        return " and " if words else ", "
    before, after = text[max(0, left.start - 10) : left.start], text[right.end : right.end + 12]
    if words == "to ":
        return None if before.endswith("from ") else ", "
    mixed_number = re.fullmatch(r"[1-9]\d* and \d/\d", text[left.start : right.end])
    if mixed_number and not before.endswith("between "):
        return " "
    new_clause = re.match(r" (?!or\b|and\b)[a-z]{2}", after) and not before.endswith("between ")
    return None if new_clause or not same_unknown else ", "


def offered(text: str, mentions: Sequence[Mention], index: int, gold: Form) -> str | None:
    """A mention with all that is joined to it, or None if the text denies it."""
    first = last = index
    value = mentions[index].value
    while first > 0 and (word := link(text, mentions[first - 1], mentions[first], gold)):
        first -= 1
        value = mentions[first].value + word + value
    while last + 1 < len(mentions) and (
        word := link(text, mentions[last], mentions[last + 1], gold)
    ):
        last += 1
        value += word + mentions[last].value
    start, end = mentions[first].start, mentions[last].end
    refuted = re.match(
        r" (?:is|was|would be)(?: not|n't| wrong| incorrect)| or (?:more|less|so)\b",
        text[end : end + 24],
    )
    return None if refuted or DENIAL.search(text[max(0, start - 20) : start]) else value


def conclusion(text: str, mentions: Sequence[Mention]) -> int:
    """The index of the last mention, or of the result in `4 + 5 = 9 points in the 40 minutes`."""
    index = len(mentions) - 1
    while index and "=" not in mentions[index].value:
        if not _CIRCUMSTANCE.fullmatch(text[mentions[index - 1].end : mentions[index].start]):
            break
        index -= 1
    return index if "=" in mentions[index].value else len(mentions) - 1


def asserted(text: str, mentions: Sequence[Mention]) -> list[Mention]:
    """Leaves out the 7 of `8, not 7`."""
    return [m for m in mentions if not _CONTRAST.search(text[max(0, m.start - 20) : m.start])]
