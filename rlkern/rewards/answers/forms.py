"""The normal form that a gold and a stated answer share, and how two of them compare."""

import re
from dataclasses import dataclass

from rlkern.rewards.answers.notation import (
    DECIMAL,
    depths,
    has_words,
    is_word,
    latex,
    rational,
    split_outside_brackets,
    without_markup,
)
from rlkern.rewards.answers.units import split_unit

MAX_NESTING = 16  # math-verify's parser is slow on brackets
ROUNDING = 1e-4  # a decimal that is further than this from a value, relatively, is another value

Question = tuple[str, str]  # for math-verify: are this gold and this answer equivalent?

_CHOICE = re.compile(r"(?:(?i:option|choice) )?(?:\( ?([A-Ja-j]) ?\)|([A-J])(?:[).:]|$))(?: (.*))?")
_RIVAL = re.compile(r"(?:^| )\(?[A-J]\)|(?:\bor|^and|^[,/]) \(?[A-J]\b|^[A-J]\b[.:]?(?: [A-J]\b|$)")
_NAME = r"(?:\\angle ?)?(?:\\[a-zA-Z]+|[a-zA-Z][a-zA-Z ]*)(?:_(?:\w|\{.*\}))?(?: ?\([a-z, ]+\))?"
_INEQUALITY = re.compile(r"[<>]|\\[lg]e(?![a-z])")
_CLOCK = re.compile(r"\d\d?(?::[0-5]\d){1,2}")


@dataclass(frozen=True)
class Form:
    """An answer as a list of values, each an expression or an equation in one LaTeX notation.

    What math-verify would drop or misread is kept beside them.
    """

    text: str  # all of it, without markup and spaces
    values: tuple[str, ...]
    units: frozenset[str] = frozenset()
    choice: str = ""  # the letter of a multiple-choice option
    words: str = ""  # set if it is only words

    @property
    def several(self) -> bool:
        return len(self.values) > 1 or bool(re.search(r",|\\pm|\\cup", "".join(self.values)))


def _squeezed(text: str) -> str:
    return re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", text)


def _values(text: str) -> list[str]:
    if re.fullmatch(r"\d+(?: \d+)+", text):  # math-verify would add them up
        return text.split()
    parts = split_outside_brackets(text, r"[,;] ?(?:(?:and|or) )?| (?:and|or) ")
    if len(parts) > 1 and all(_INEQUALITY.search(part) for part in parts):
        return [(r" \cap " if " and " in text else r" \cup ").join(parts)]
    return [part for part in parts if part]


def normal_form(answer: str, *, may_hedge: bool = True) -> Form:
    """A gold does not hedge, so its `(D) A or B` is option D."""
    text = without_markup(answer).rstrip(".,; \n")
    text = re.sub(r"""^(["'])(.+)\1$""", r"\2", text)
    whole, choice = _squeezed(text), ""
    if (found := _CHOICE.fullmatch(text)) and not (may_hedge and _RIVAL.search(found[3] or "")):
        choice, text = (found[1] or found[2]).upper(), found[3] or ""
    letters = re.findall(r"[^\W\d_]+", text)
    only_words = re.fullmatch(r"(?:[^\W\d_]|[ '.]|\b-\b)+", text) and any(map(is_word, letters))
    pairs = [split_unit(value, answer) for value in _values(latex(text))]
    if only_words and pairs and not re.search(r"\d|^-?\\infty$", pairs[0][0]):
        words = re.sub(r"^(?:the|an?) ", "", " ".join(letters).casefold())
        words = words.removesuffix("s") if words.startswith("no ") else words  # no solution(s)
        return Form(whole, (text,), choice=choice, words=words)
    values = tuple(value.strip() for value, _ in pairs) or ((choice,) if choice else ())
    return Form(whole, values, frozenset(unit for _, unit in pairs if unit), choice)


def _sides(value: str) -> list[str]:
    return split_outside_brackets(value, "=")


def _solved(gold: list[str], given: list[str]) -> tuple[list[str], list[str]]:
    """Drops each `x =` that the other side does not have, and the working before a result."""
    if not any(len(_sides(value)) > 1 for value in gold):
        return gold, [_sides(value)[-1] for value in given]
    names = [_sides(value)[0] for value in gold]
    if any("=" in value for value in given) or not all(re.fullmatch(_NAME, n) for n in names):
        return gold, given
    results = [_sides(value)[-1] for value in gold]
    if len({name.partition("_")[0] for name in names}) > 1:  # different unknowns have an order
        return [f"({', '.join(results)})"], given
    return results, given


def _exact_or_rounded(value: str, rounded: bool) -> str:
    r"""The side of `\frac{1}{3} \approx 0.33` that is asked for."""
    sides = split_outside_brackets(value, r"\\approx")
    if len(sides) > 1 and re.fullmatch(f"(?:{_NAME})?", sides[0]):
        return f"{sides[0]} = {sides[-1]}".removeprefix(" = ")
    return sides[-1 if rounded else 0]


def _ratio(value: str) -> str:
    terms = split_outside_brackets(value, ":")
    if len(terms) > 2:
        return "(" + ", ".join(rf"\frac{{{term}}}{{{terms[0]}}}" for term in terms) + ")"
    return rf"\frac{{{terms[0]}}}{{{terms[1]}}}" if len(terms) == 2 else value


def _compare_values(gold: list[str], given: list[str]) -> bool | Question:
    if set(map(_squeezed, gold)) == set(map(_squeezed, given)):
        return True
    if all(map(_CLOCK.fullmatch, gold + given)):
        return [time.lstrip("0") for time in gold] == [time.lstrip("0") for time in given]
    gold, given = list(map(_ratio, gold)), list(map(_ratio, given))
    wanted, found = set(map(rational, gold)), set(map(rational, given))
    if None not in wanted | found:
        if wanted == found:
            return True
        near = (a and b and a != b and abs(a / b - 1) <= ROUNDING for a in wanted for b in found)
        if "." not in "".join(gold + given) or not any(near):
            return False
    question = ", ".join(gold), ", ".join(given)
    if None not in wanted and has_words(question[1]):
        return False
    return (
        question if all(max(depths(side), default=0) <= MAX_NESTING for side in question) else False
    )


def compare(gold: Form, given: Form) -> list[bool | Question]:
    """The answer is right if any item is true, or is a question to which math-verify says yes."""
    if gold.text == given.text:
        return [True]
    if gold.choice and given.choice:
        return [gold.choice == given.choice]
    if gold.words and given.words:
        return [gold.words.replace(" ", "") == given.words.replace(" ", "")]
    if gold.choice and gold.text != gold.choice and given.text == gold.choice.lower():
        return [True]
    if not given.values or (gold.units and given.units and gold.units != given.units):
        return [False]
    if given.words or (gold.words and not re.search(r"\\cdot", given.values[0])):
        return [False]
    wanted, found = list(gold.values), list(given.values)
    for form, values, other in ((gold, wanted, given), (given, found, gold)):
        letter = "".join(form.units).replace(" ", "^")  # `6 m` beside `6m` is a product after all
        if re.fullmatch(r"[a-z](\^\d)?", letter) and not other.units:
            named = re.search(
                rf"(?i)(?<![a-z\\]){letter[0]}(?![a-z])", _sides(other.values[-1])[-1]
            )
            values[-1] += f" {named[0]}{letter[1:]}" if named else ""
    wanted = [_exact_or_rounded(value, rounded=False) for value in wanted]
    rounded = all(re.fullmatch(f"-?{DECIMAL}", _sides(value)[-1]) for value in wanted)
    wanted, found = _solved(wanted, [_exact_or_rounded(value, rounded) for value in found])
    readings = [(wanted, found)]
    if gold.units == {"%"} and not given.units:
        readings.append(([rf"\frac{{{value}}}{{100}}" for value in wanted], found))
    if given.units == {"%"} and not gold.units:
        readings.append((wanted, [rf"\frac{{{value}}}{{100}}" for value in found]))
    return [_compare_values(*reading) for reading in readings]
