"""Multiple-choice rows. The answer may be a choice's text, its letter, or its index from 0 or 1."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from string import ascii_uppercase as LETTERS

from rlkern.options import InputError
from rlkern.train.data.row import Row

_ANSWERS = (
    "answer",
    "answerkey",
    "answer_index",
    "label",
    "ground_truth",
    "reward_model.ground_truth",
    "final_answer",
    "solution",
)
_COLUMNS = frozenset({"choices", "options", "a"})
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_NUMBER = re.compile(r"(\d{1,6})(?:\.0+)?")
_TEXT, _LABEL = "the choice's text", "a letter"
_FROM_0, _FROM_1 = "an index from 0", "an index from 1"


def _labelled(row: Row) -> tuple[list[str], list[str]]:
    """The choices, and the labels that the row gives them, if it does."""
    if _COLUMNS.isdisjoint(row.values):
        return [], []
    name = row.filled("choices", "options")
    if name is None:  # a column for each choice, as in MMLU's CSV files
        labels = [letter for letter in LETTERS[:10] if row.has(letter.lower())]
        in_columns = len(labels) > 1 and "".join(labels) == LETTERS[: len(labels)]
        answer = row.get(row.filled(*_ANSWERS) or "")
        if in_columns and str(answer).strip().upper() in labels:
            return [row.text(letter.lower()) for letter in labels], labels
        return [], []
    value, labels = row.get(name), []
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = row.parsed(name, value)
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # ARC
        value, labels = value["text"], value.get("label") or []
    elif isinstance(value, dict) and all(len(key) == 1 for key in value):
        labels = sorted(key for key in value if value[key] is not None)
        value = [value[label] for label in labels]
    elif not isinstance(value, list):
        if name == "options":  # settings, and not choices
            return [], []
        raise row.error(f"{name!r} must be a list of choices (--columns {name}= leaves it out)")
    elif all(isinstance(choice, dict) and "text" in choice for choice in value):
        labels = [choice["label"] for choice in value if "label" in choice]
        value = [choice["text"] for choice in value]
    if labels and len(labels) != len(value):
        raise row.error(f"{name!r} has {len(value)} choices but {len(labels)} labels")
    return [row.checked(name, choice) for choice in value], [str(x).upper() for x in labels]


def _readings(row: Row, texts: list[str], labels: list[str]) -> dict[str, int]:
    """The index of the right choice, under each notation that fits this row."""
    name, value = row.first(_ANSWERS)
    answer = row.checked(name, value[0] if isinstance(value, list) and len(value) == 1 else value)
    if answer.upper() in labels:
        return {_LABEL: labels.index(answer.upper())}
    answer = answer.rpartition("####")[2].strip()
    found = {_TEXT: texts.index(answer)} if answer in texts else {}
    if letter := _LETTER.fullmatch(answer):
        found[_LABEL] = LETTERS.index(letter[1].upper())
    elif number := _NUMBER.fullmatch(answer):
        found |= {_FROM_0: int(number[1]), _FROM_1: int(number[1]) - 1}
    return {notation: index for notation, index in found.items() if 0 <= index < len(texts)}


def settle_notation(rows: Sequence[Row]) -> None:
    """Tells each row which notations fit most of the file, since one row seldom shows it."""
    rows = [row for row in rows if not _COLUMNS.isdisjoint(row.values)]
    fits = Counter[str]()
    for row in rows:
        with suppress(InputError):  # it is reported when the row is read
            texts, labels = _labelled(row)
            fits.update(_readings(row, texts, labels).keys() if texts else ())
    best = {notation for notation, count in fits.items() if count == max(fits.values())}
    for row in rows:
        row.notations = best


def _right_index(row: Row, texts: list[str], labels: list[str]) -> int:
    name, value = row.first(_ANSWERS)
    readings = _readings(row, texts, labels)
    numeric = _FROM_0 in readings or _FROM_1 in readings
    if (
        {_FROM_0, _FROM_1} <= set(row.notations)
        and len(readings.keys() & {_FROM_0, _FROM_1}) == 1
        and _TEXT not in row.notations
    ):
        raise row.error(f"{name!r} is {value}, but some rows count from 0 and others from 1")
    if row.notations and (numeric or not readings.keys().isdisjoint(row.notations)):
        readings = {key: index for key, index in readings.items() if key in row.notations}
    if numeric and _TEXT in readings and isinstance(value, str) and not row.delimiter:
        return readings[_TEXT]  # in quotes like the choices, in a format that has numbers
    mmlu = name == "answer" and isinstance(value, int) and "choices" in row.values
    if mmlu and readings.keys() == {_FROM_0, _FROM_1}:
        return readings[_FROM_0]  # MMLU's layout, whose class labels count from 0
    if not readings:
        like = f", like the other rows' ({' or '.join(sorted(row.notations))})"
        raise row.error(
            f"{name!r} must be the text of the right answer, its letter or its index"
            f"{like if row.notations else ''}, not {str(value)[:60]!r}"
        )
    if len({texts[index] for index in readings.values()}) > 1:
        raise row.error(
            f"{name!r} is {value}, which could be {' or '.join(readings)}, and no other row "
            f"settles which; write {'letters' if numeric else 'indices'} as the answers"
        )
    return next(iter(readings.values()))


def choices(row: Row) -> tuple[list[str], str]:
    """The choices and the right one's text. A row with no choices gives `([], "")`."""
    texts, labels = _labelled(row)
    return texts, texts[_right_index(row, texts, labels)] if texts else ""


def lettered_choices(row: Row) -> list[str]:
    """The choices as lines such as "B. 12"."""
    texts, _ = _labelled(row)
    if len(texts) > len(LETTERS):
        raise row.error(f"there are {len(texts)} choices, and only {len(LETTERS)} letters")
    pairs = list(zip(LETTERS, texts, strict=False))
    if all(re.match(rf"\(?{letter}[.):]", text) for letter, text in pairs):
        return texts
    return [f"{letter}. {text}" for letter, text in pairs]


def right_letter(row: Row) -> str:
    return LETTERS[_right_index(row, *_labelled(row))]
