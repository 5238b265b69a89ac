"""Finds the answer that a completion states. Every search covers a bounded stretch of text."""

import re
from collections import deque

from rlkern.rewards.answers import prose
from rlkern.rewards.answers.forms import Form, normal_form
from rlkern.rewards.answers.notation import has_words, is_word, without_markup
from rlkern.rewards.answers.prose import Mention
from rlkern.rewards.answers.units import NUMBER_WORD
from rlkern.rewards.thinking import after_thinking

REACH = 1000  # characters: the longest answer, and how far from a cue one is looked for
_MAX_CUES = 32  # boxes or "answer" lines, counted from the end

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s{0,9}|<\|begin_of_box\|>")
_TAG = re.compile(r"<(?:final_)?answer>", re.IGNORECASE)
_END_TAG = re.compile(r"</(?:final_)?answer>", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"(?i)[\s.?_]*|\\[lc]?dots|<?(?:your |final )*answer(?: here)?>?")
_BOX_NAME = re.compile(r"(?<![\w\\])([a-zA-Z](?:_\{?\w\}?)?) ?= ?$")
_ANSWER_LINE = re.compile(
    r"(?i)\b(?:answer|correct (?:option|choice|result|value|total))s?\b[*_} ]{0,4}"
    r"(?:(?:(?:to|for) [^.\n:]{1,60}? )?(?:is|are|(?:would|should|must|will) be)\b[*_ ]{0,4}:?"
    r"|[:=]|(?=\n))"
    r"|\b(?:oops|wait|actually|sorry|wrong|mistake)\b[^\n\d]{0,40}?"
    r"\b(?:it should be|I meant?|make that)\b"
    r"|答案[是为:\N{FULLWIDTH COLON}]+"
    r"|####(?!#)(?=[^\n]{1,200}\Z|[^\na-zA-Z]{1,200}\n)"
)
_LEAD = re.compile(  # what may stand between "the answer is" and its value
    r"(?i)(?:\W|\b(?:about|approximately|exactly|option|choice|therefore|thus|then|just|simply"
    r"|indeed|still|actually|clearly|probably|equal to)\b)*"
)
_SENTENCE_END = re.compile(r"(?<![ap]\.m)(?<!^[A-J])[.?](?=\s|$)|\n")


def _last(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """The last matches, from the end backwards."""
    return list(reversed(deque(pattern.finditer(text), _MAX_CUES)))


def _box(text: str, opening: re.Match[str]) -> Mention | None:
    """None if the box never closes."""
    start = opening.end()
    inside = text[start : start + REACH + 2]
    if opening[0].startswith("<"):
        value, closed, _ = inside.partition("<|end_of_box|>")
        return Mention(opening.start(), start + len(value + closed), value) if closed else None
    if not inside.startswith("{"):
        number = re.match(r"-?\d+(?:\.\d+)?|", inside)
        assert number
        return Mention(opening.start(), start + number.end(), number[0])
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", inside):
        depth += (brace[0] == "{") - (brace[0] == "}")
        if depth == 0:
            return Mention(opening.start(), start + brace.end(), inside[1 : brace.start()].strip())
    return None


def boxes(text: str) -> list[Mention] | None:
    """The last boxes that hold something, or None if the text breaks off inside one."""
    found: list[Mention] = []
    for opening in _last(_BOX, text):
        if not (box := _box(text, opening)):
            return found or None
        before = text[max(0, box.start - 20) : box.start]
        if not _PLACEHOLDER.fullmatch(without_markup(box.value)):
            if name := _BOX_NAME.search(before):
                box = box._replace(start=box.start - len(name[0]), name=name[1])
            found = [box, *(later for later in found if later.start >= box.end)]
    return found


def _starts_with_words(text: str) -> bool:
    found = re.match(r"[^\W\d_]+(?=[ :,']|$)|[^\x00-\x7f]", text)
    return bool(found and (is_word(found[0]) or re.match(r"[AI] [a-z]{2}", text)))


def _words(sentence: str, gold: Form) -> str | None:
    """What a sentence offers where the gold is a word or a name."""
    if re.search(r"(?i)\b(?:or|maybe|perhaps)\b", sentence) and " or " not in gold.words:
        return None
    clause = re.split(r"[,;!(]| (?:because|since|as) ", sentence)[0]
    if normal_form(clause).words == gold.words:
        return clause
    return re.split(r"\b(?:is|are|was|were|be|get)\b:?|'s |:", sentence)[-1].strip(" !")


def _in_prose(text: str, gold: Form, *, first: bool, at_once: bool = False) -> str | None:
    """The last value of a text without markup. With `first`, that of its first sentence.

    That is the value that the sentence starts with, else its last one, or none with `at_once`.
    """
    sentences = [part.strip() for part in _SENTENCE_END.split(text) if part.strip()]
    if not sentences:
        return None
    sentence = sentences[0 if first else -1]
    form = normal_form(sentence)
    repeats_gold = form.text == gold.text or (gold.words and form.words == gold.words)
    if repeats_gold and not re.search(r"\d", sentence):
        hedged = first and re.match(r"(?i)or\b", "".join(sentences[1:2]))
        return None if hedged else sentence
    if gold.words and not gold.choice:
        return _words(sentence, gold)
    text = prose.without_asides(text)
    mentions = prose.options(text) if gold.choice else []
    if first and (marker := re.match(r"\([A-J]\) |[A-J]\) ", text)) and not gold.choice:
        text = text[marker.end() :]
    end = len(text)
    if first and (stop := _SENTENCE_END.search(text)) and "\\begin" not in text[: stop.start()]:
        end = stop.start()
    if not any(mention.start < end for mention in mentions):
        mentions = prose.expressions(text, gold) or prose.spelt_numbers(text)
    mentions = prose.asserted(text, mentions)
    if not (inside := [mention for mention in mentions if mention.start < end]):
        spelt = re.fullmatch(rf"(?i){NUMBER_WORD}(?: \w+)?", sentence)
        return sentence if spelt or (gold.words and first) else None
    leads = first and _LEAD.fullmatch(text[: inside[0].start])
    if at_once and not leads and not text.startswith("not "):
        return None
    return prose.offered(text, mentions, 0 if leads else prose.conclusion(text, inside), gold) or ""


def _answer_line(text: str, gold: Form) -> str | None:
    """The value after the last "answer" that has one. It is empty if the line denies it."""
    cues = _last(_ANSWER_LINE, text)
    if len(cues) > 1:  # one bare answer line straight after another is a hedge
        earlier, later = text[cues[1].end() : cues[0].start()], text[cues[0].end() :]
        if all(re.fullmatch(r"[\s\d.]{1,20}", part) for part in (earlier, later)):
            return " or ".join(part.strip("\n .") for part in (earlier, later))
    for cue in cues:
        line = without_markup(_whole_words(text[cue.end() : cue.end() + REACH], cut_end=True))
        at_once = cue[0].rstrip("*_ ")[-1].isalpha() and text[cue.end() : cue.end() + 1] != "\n"
        value = _in_prose(line.lstrip(":*} \n"), gold, first=True, at_once=at_once)
        if value is not None:
            return value
    return None


def _whole_words(text: str, *, cut_end: bool) -> str:
    """Drops the maths at the edge of a full window, since a cut number reads as another one."""
    if len(text) < REACH:
        return text
    inwards = text[::-1] if cut_end else text
    word = re.search(r"\s[^\W\d_]{2,}\s|\n|[\u4e00-\u9fff]", inwards)
    rest = inwards[word.start() :] if word else ""
    return rest[::-1] if cut_end else rest


def _in_boxes(text: str, found: list[Mention], gold: Form) -> str | None:
    found = prose.asserted(text, found) or found
    last = found[-1]
    before = without_markup(text[max(0, last.start - 40) : last.start])
    after = text[last.end : last.end + REACH]
    revised = re.search(r"(?i)final answer", after) or prose.CORRECTION.search(after)
    if revised and (value := _answer_line(after, gold)):
        return value
    if prose.DENIAL.search(before) and not before.endswith("than"):
        return None
    # A second guess may stand outside the box.
    rival = re.match(
        r"[,.]? ?\(?(?i:or (?:maybe|perhaps|possibly) (\S+)|or (-?\d+)(?=[.)]?$|[.)]\s))",
        without_markup(after[:60]),
    ) or re.search(r"\b(?:is|be|either) (-?\d+),? or( maybe)?$", before)
    if rival and (rival[1] or rival[2]) and (rival.lastindex == 1 or last.value.isdigit()):
        return f"{last.value} or {rival[1] or rival[2]}"
    group = [last]
    for box in reversed(found[:-1]):
        gap = text[box.end : group[0].start]
        wanted = len(group) < len(gold.values) > len(normal_form(last.value).values)
        listed = wanted and len(gap) < 80 and not prose.CORRECTION.search(gap)
        by_case = len(gap) < 80 and re.match(r"(?i)\W*(?:but |and )?(?:if|otherwise)\b", gap)
        if not (listed or by_case or prose.link(text, box, group[0], gold)):
            break
        group.insert(0, box)
    if len({box.value for box in group}) > 1:
        named = any("=" in value for value in gold.values)
        return ", ".join(
            f"{box.name} = {box.value}" if named and box.name else box.value for box in group
        )
    plain = without_markup(last.value)
    if _starts_with_words(plain) and normal_form(last.value).text != gold.text and not gold.words:
        return _in_prose(plain, gold, first=False) if re.search(r"\d| [A-J]\b", plain) else plain
    return last.value


def _in_tags(text: str, tags: list[re.Match[str]], gold: Form) -> tuple[str | None, int]:
    """The answer in the last tags that hold something, and where they end."""
    found: list[Mention] = []
    for tag in tags:
        closing = _END_TAG.search(text, tag.end(), found[0].start if found else len(text))
        inside = text[tag.end() : closing.start() if closing else None]
        # A stop string may have removed the closing tag, but a mere mention has none either.
        if (closing or len(tags) == 1) and not _PLACEHOLDER.fullmatch(inside.strip()[:REACH]):
            found.insert(0, Mention(tag.start(), closing.end() if closing else len(text), inside))
        if len(found) == 2:
            break
    if not found:
        return None, 0
    values = [_stated(_TAG.sub("", tag.value), gold) or "" for tag in found]
    if len(set(values)) > 1 and prose.link(text, found[0], found[1], gold):
        return ", ".join(values), found[-1].end
    return values[-1], found[-1].end


def _stated(text: str, gold: Form) -> str | None:
    text = text.strip()
    value, end = _in_tags(text, _last(_TAG, text), gold)
    if (found := boxes(text[end:])) is None:
        return None
    if found:
        return _in_boxes(text[end:], found, gold)
    if value is not None:
        return value
    if len(text) <= REACH and normal_form(text).text == gold.text:
        return text
    if (value := _answer_line(text, gold)) is not None:
        return value
    plain = without_markup(_whole_words(text[-REACH:], cut_end=False))
    if len(text) < REACH and not has_words(plain) and not re.search(r"\n|[.:] |!$", plain):
        return text  # one bare expression
    return _in_prose(plain, gold, first=False)


def stated_answer(completion: str, gold: Form) -> str | None:
    """After the thinking: the last box or answer tag, else "answer" line, else expression.

    The gold says what kind of thing to look for: a value, several, an option's letter or a word.
    """
    return _stated(after_thinking(completion), gold) or None


def stated_gold(text: str) -> str:
    """A solution's last box, or what follows its `####` or its "answer", or else all of it."""
    if found := boxes(text):
        group = [found.pop()]
        while found and re.fullmatch(
            r"[\s$,]*(?:and|or|,)[\s$]*", text[found[-1].end : group[0].start]
        ):
            group.insert(0, found.pop())
        return ", ".join(box.value for box in group)
    if _BOX.search(text):  # it is empty, or never closes
        return ""
    if (tags := _last(_TAG, text)) and (closing := _END_TAG.search(text, tags[0].end())):
        return text[tags[0].end() : closing.start()].strip()
    if "####" in (last_line := text.rpartition("\n")[2]):
        return last_line.rpartition("####")[2].strip()
    if cues := _last(_ANSWER_LINE, text):
        return text[cues[0].end() :].strip().partition("\n")[0]
    return text.strip()
