"""The many ways to type one thing, rewritten as one LaTeX form. No step changes a value."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from itertools import accumulate

Rules = Sequence[tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]]

FUNCTIONS = "(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|log|ln|exp|sqrt|pi"
DECIMAL = r"(?:\d+(?:\.\d+)?|\.\d+)"
_GROUP = r"\{((?:[^{}]|\{[^{}]*\})*)\}"  # braces, with one more level inside
_SHORT_WORDS = frozenset(
    "am an as at be by do go he if in is it me my no of oh ok on or so to up us we "  # noqa: SIM905
    "why try dry fly sky hmm bad bed".split()
)
_SYMBOLS = {
    **dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}", "-"),
    **dict.fromkeys("\N{MULTIPLICATION SIGN}·⋅", r" \cdot "),
    **dict.fromkeys("÷\N{FRACTION SLASH}", "/"),
    **dict.fromkeys("≤⩽", r" \le "),
    **dict.fromkeys("≥⩾", r" \ge "),
    "\N{RIGHT SINGLE QUOTATION MARK}": "'",
    "\N{UNION}": r" \cup ",
    "。": ". ",
    "、": ", ",
    "≠": r" \ne ",
    "≈": r" \approx ",
    "±": r" \pm ",
    "∈": r" \in ",
    "∞": r"\infty ",
    "∅": r"\emptyset ",
    "√": r"\sqrt ",
    "∛": r"\sqrt[3]",
    "°": r"^\circ ",
    **{
        letter: "\\" + unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda") + " "
        for letter in "αβγδεθλμπρστφω"
    },
}
_TRANSLATION = str.maketrans(_SYMBOLS)
_SYNONYMS = {
    **dict.fromkeys(("dfrac", "tfrac", "cfrac"), "frac"),
    **dict.fromkeys(("dbinom", "tbinom"), "binom"),
    **dict.fromkeys(("leq", "leqslant"), "le"),
    **dict.fromkeys(("geq", "geqslant"), "ge"),
    "neq": "ne",
    "times": "cdot",
    "varnothing": "emptyset",
    "bar": "overline",
}


def rules(*pairs: tuple[str, str | Callable[[re.Match[str]], str]]) -> Rules:
    return [(re.compile(pattern), replacement) for pattern, replacement in pairs]


def rewritten(text: str, steps: Rules) -> str:
    for pattern, replacement in steps:
        text = pattern.sub(replacement, text)
    return text


def is_word(letters: str) -> bool:
    """Whether a run of letters reads as a word, such as `even`, or as variables, such as `abc`."""
    letters = letters.lower()
    if letters in _SHORT_WORDS or not letters.isascii():
        return True
    if len(letters) < 3 or re.fullmatch(FUNCTIONS, letters) or not re.search("[aeiou]", letters):
        return False
    neighbours = ord(max(letters)) - ord(min(letters)) <= len(letters) == len(set(letters))
    return not neighbours


def has_words(text: str) -> bool:
    """Whether there are words outside the names of LaTeX's commands and environments."""
    text = re.sub(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+", " ", text)
    return any(map(is_word, re.findall(r"[^\W\d_]{2,}|[^\W\d_a-zA-Z]", text)))


def depths(text: str) -> list[int]:
    """How many brackets are open after each character. An interval may mix their kinds."""
    return list(accumulate((char in "([{") - (char in ")]}") for char in text))


def split_outside_brackets(text: str, separator: str) -> list[str]:
    cuts = list(re.finditer(separator, text))
    depth = depths(text) if cuts else []
    edges = [edge for cut in cuts if depth[cut.start()] <= 0 for edge in cut.span()]
    edges = [0, *edges, len(text)]
    return [text[start:end].strip() for start, end in zip(edges[::2], edges[1::2], strict=True)]


_BEFORE_UNICODE = rules(
    ("[⁰¹²³⁴-⁹⁺⁻ⁿ]+", r"^{\g<0>}"),
    ("[₀-₉]+", r"_{\g<0>}"),
    ("[¼-¾⅐-⅞]", r" \g<0>"),
    ("º", "°"),
)
_MARKUP = rules(
    (r"<<[^<>]*>>|<\|\w+\|>|</?(?:s|b|i|p|em|strong|br|eos|end_of_turn)>|`", ""),
    (r"(?<![\w)])(\*\*?|__)(?=[^\s*])([^*\n]{1,200}?)(?<=\S)\1(?![\w(])", r"\2"),
    (r"(?<=[\w)])( ?)\*\*\1(?=[-\w(])", "^"),
    (r"\*\*|(?m:^[ \t]*[-*•] )", ""),
    (r"\\(?:left|right)\.|\\(?:left|right|[bB]igg?[lr]?|displaystyle|rm|bf)(?![a-zA-Z])", ""),
    (r"\\(?:begin|end)\{(?:align|equation|gather)[a-z*]*\}", "\n"),
    (r"(?<=\d)(?:,\\! ?|\{,\})(?=\d{3}(?!\d))", ""),
    (r"(?<=\d)\{,\}(?=\d)", "."),
    (r"(?<=\d)\.(?=/)", ""),
    (r"(\.\d{0,6}?)(?:(\d)\2{2,}|(\d{2,6}?)\3+) ?(?:\.\.\.|\\[lc]?dots)", r"\1\\overline{\2\3}"),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
    (r"\\!", ""),
    (r"\\([%#])", r"\1"),
    (r"\^ ?\{ ?\\circ ?\}|\\(?:text)?degree\b", r"^\\circ "),
    (r"\\[a-z]+", lambda name: "\\" + _SYNONYMS.get(name[0][1:], name[0][1:])),
    (r"\\operatorname\{([a-z]+)\}", r"\\\1 "),
    (r"(?<=[_^])\\(?:text|mathrm) ?(?=\{)|(?<=[_^]\{)\\(?:text|mathrm) ?(?=\{)", ""),
    (r"\\math(?:rm|it) ?\{([dei])\}", r" \1"),
    *[(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boxed) ?" + _GROUP, r" \1 ")] * 2,
    (r"(?<=[\d}] ) *([a-zA-Z]+) +(?=\^)", r"\1"),
    (r"(?<!\\)\\[][()]|\\?\$", ""),
    (r"[^\S\n]+", " "),
)


def without_markup(text: str) -> str:
    """`text` without Markdown, maths delimiters, fonts and spacing, and with LaTeX for symbols."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", rewritten(text, _BEFORE_UNICODE))
        text = text.translate(_TRANSLATION)
    return rewritten(text, _MARKUP).strip()


def _written_out(found: re.Match[str]) -> str:
    """math-verify would read `e` as a constant, and round a decimal times a power of ten."""
    return f"{Decimal(f'{found[1]}e{found[2]}'):f}"


def _repeating(found: re.Match[str]) -> str:
    whole, fixed, period = found.groups()
    tail = Fraction(int(period), 10 ** len(period) - 1)
    value = (int(whole + fixed or 0) + tail) / 10 ** len(fixed)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def _mixed(found: re.Match[str]) -> str:
    whole, top, bottom = (int(number) for number in found.groups() if number)
    return rf"\frac{{{whole * bottom + top}}}{{{bottom}}}" if top < bottom else found[0]


def _ungrouped(found: re.Match[str]) -> str:
    return re.sub("[ ,]", "", found[0])


_START = r"(?<![\d.^_])"  # of a number that is no exponent and no subscript
_ROUND = r"\(((?:[^()]|\([^()]*\))*)\)"
_NOTATION = rules(
    (r"\s+", " "),
    (r"\b(?:np|numpy|math)\.(?=[a-z])", ""),
    (rf"(?<![\\a-zA-Z])({FUNCTIONS})(?![a-zA-Z])", r"\\\1"),
    (r"(?<![\\a-zA-Z])(?:[iI]nfinity|inf|oo)\b", r"\\infty"),
    (r"\+ ?(?=\\infty)|^\+", ""),
    (r"^\\\{ ?\\\}$", r"\\emptyset"),
    (r"(?<=[])]) ?U ?(?=[\[(])", r" \\cup "),
    (r"<=|>=", lambda sign: r" \le " if sign[0] == "<=" else r" \ge "),
    (r"\\langle ?(.*?) ?\\rangle", r"(\1)"),
    (r"(?<=\d) ?e\{([-+]?\d+)\}", r"e\1"),
    (r"\\dot ?\{?(\d)\}?(?:(\d*)\\dot ?\{?(\d)\}?)?", r"\\overline{\1\2\3}"),
    (r"(?<=\d) ?(?:\\Omega|Ω)$", " ohm"),
    (r"\\lt\b", "<"),
    (r"\\gt\b", ">"),
    (r"\*|(?<=\d) x (?=\d)|(?<=\d)x(?=10\^)", r" \\cdot "),
    *[(r"(\\sqrt(?:\[\d\])?|\^) ?" + _ROUND, r"\1{\2}")] * 2,
    (rf"(\\sqrt(?:\[\d\])?|\^) ?(-?{DECIMAL})", r"\1{\2}"),
    (r"\\sqrt ([a-zA-Z])", r"\\sqrt{\1}"),
    (r"\\frac ?(\w|\{[^{}]*\}) ?(\w)", r"\\frac\1{\2}"),
    (r"\\frac ?(\w) ?\{", r"\\frac{\1}{"),
    (r"(?<![\d.])\.(?=\d)", "0."),
    (_START + r"[1-9]\d{0,2}(?: \d{3})+(?![\d/])", _ungrouped),
    (_START + r"(\d+)\.(\d*) ?\\overline ?\{?(\d+)\}?", _repeating),
    (_START + r"(\d+)(?: (\d+)/(\d+)| ?\\frac\{(\d+)\}\{(\d+)\})(?![\d.^])", _mixed),
    (_START + rf"({DECIMAL})[eE]([-+]?\d{{1,3}})(?![\d.])", _written_out),
    (rf"(?<![\d.^_/])({DECIMAL}) *\\cdot *10\^\{{([-+]?\d{{1,3}})\}}", _written_out),
    (r"(?<=\d)(?:st|nd|rd|th)$|(?<=\d)\^\{+ ?(?:st|nd|rd|th) ?\}+", ""),
    (r"^\\\{ ?[a-z](?: ?\\in ?\\mathbb\{R\})? ?(?:\\mid|\||:)(.*)\\\}$", r"\1"),
    (r"^([a-zA-Z]) ?\\in(?![a-z])", r"\1 ="),
    (r" +", " "),
)
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:,\d{3})+(?!,?\d)")


def latex(text: str) -> str:
    """One LaTeX form of an expression that is already without markup."""
    if not re.search(r"[(\[]|\\\{", text):  # in brackets, 1,200 is two numbers
        text = _THOUSANDS.sub(_ungrouped, text)
    return rewritten(text, _NOTATION).strip()


_RATIONAL = re.compile(
    rf"(-?)(?:({DECIMAL})(?:/(-?{DECIMAL}))?|\\frac\{{(-?{DECIMAL})\}}\{{(-?{DECIMAL})\}})"
)


def rational(expression: str) -> Fraction | None:
    """The exact value of a plain number or fraction."""
    if re.search(r"\d \d", expression):
        return None
    if not (found := _RATIONAL.fullmatch(expression.replace(" ", ""))):
        return None
    top = Fraction(Decimal(found[1] + "1")) * Fraction(Decimal(found[2] or found[4]))
    bottom = Fraction(Decimal(found[3] or found[5] or 1))
    return top / bottom if bottom else None
