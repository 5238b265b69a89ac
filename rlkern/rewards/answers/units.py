"""Words that stand beside a number: its unit, its scale, or the number itself spelt out."""

import re
from decimal import Decimal

from rlkern.rewards.answers.notation import DECIMAL, is_word

_SPELLINGS = (
    "mm millimeter millimetre, cm centimeter centimetre, m meter metre, km kilometer kilometre, "
    "nm nanometer nanometre, inch inches in, ft foot feet, yd yard, mi mile, "
    "mg milligram, g gram, kg kilogram kilo, lb pound, oz ounce, ton tonne, "
    "ml milliliter millilitre, l liter litre, gal gallon, cup, quart, pint, "
    "ms millisecond, s second, min minute, h hr hour, day, week, month, yr year, am, pm, "
    "dollar usd, cent ¢, euro eur €, £ gbp, ¥ yen yuan, ₹ rupee rs, % percent, "
    "deg degree, rad radian, k kelvin, c celsius, f fahrenheit, n newton, j joule, kj kilojoule, "
    "w watt, kw kilowatt, v volt, ev, kev, mev, hz hertz, khz, mhz, pa pascal, kpa, mol mole, "
    "ohm, amp ampere, cal calorie, kcal, kb, mb, gb"
)
_UNITS = {name: names.split()[0] for names in _SPELLINGS.split(", ") for name in names.split()}
_UNITS |= {"mph": "mi h", "kph": "km h", "kmh": "km h"}
_MONEY = ("dollar", "cent", "euro", "£", "¥", "₹")
_POWERS = {"square": "2", "sq": "2", "squared": "2", "cubic": "3", "cubed": "3"}
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_ONES = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "  # noqa: SIM905
    "fifteen sixteen seventeen eighteen nineteen".split()
)
_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_NUMBERS = {word: i for i, word in enumerate(_ONES)} | {
    f"{ten} {one}".removesuffix(" zero"): 20 + 10 * i + j
    for i, ten in enumerate(_TENS)
    for j, one in enumerate(_ONES[:10])
}
NUMBER_WORD = rf"(?:(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_ONES[1:10])}))?|{'|'.join(_ONES)})\b"

# After a number, these words change what it says, so they are never dropped.
QUALIFIERS = r"or|not|plus|minus|factorial|halves|(?:third|fourth|fifth|tenth|hundredth)s"
_SCALED = re.compile(rf"({DECIMAL}) ?({'|'.join(_SCALES)})\b", re.IGNORECASE)
_SIGN_FIRST = re.compile(r"^(-?) ?([€£¥₹]|USD|Rs)\.? ?(.+)")
_BASE = re.compile(
    r"\(?([\dA-F]*\d[\dA-F]*|[A-F]{2,})\)?(?:_\{* ?(\d+) ?\}*| \(?(?:in )?base (\d+)\)?)"
)
_TERM = r"(?:[^\W\d_]++\.?|[%€£¥₹¢]|\^\\circ)(?: ?\^\{-?\d\})?"
_TAIL = re.compile(rf"(?:(?<=[\d}})\]])|(?<=\\pi))(?: ?(?:/|\\cdot)? ?{_TERM})++$")


def _known(word: str) -> str | None:
    word = word.lower()
    return _UNITS.get(word) or (_UNITS.get(word.removesuffix("s")) if len(word) > 2 else None)


def belongs_to_number(word: str) -> bool:
    """Whether a word of a sentence is part of the quantity before it."""
    word = word.lower()
    return word != "in" and bool(_known(word) or word in _POWERS or word in _SCALES)


def _named(tail: str) -> str:
    """One spelling of a unit. What is counted, such as apples, is no part of it."""
    tail = re.sub(r"(?i)\b([ap])\.m\b", r"\1m", tail.replace(r"^\circ", " deg "))
    words = re.findall(r"[^\W\d_]+|[%€£¥₹¢]|\d", re.sub(r"\bin (?=[a-z])", "", tail))
    symbols = [word for word in words if word.isalpha() and not is_word(word) and word != "sq"]
    names = [name for word in words if (name := _known(word))] or symbols
    if names and names[0] in _MONEY:
        return names[0]
    if len(names) > 1 and names[0] == "deg":  # of a temperature
        names = names[1:]
    powers = [_POWERS.get(word, word) for word in words if word in _POWERS or word in ("2", "3")]
    return " ".join(names + powers) if names else ""


def _is_unit(value: str, tail: str, typeset: str) -> bool:
    """Whether the letters after a value are a unit or a noun, and not variables."""
    words = re.findall(r"[^\W\d_]+", tail.replace(r"\cdot", " ").replace(r"^\circ", " deg "))
    first, spaced = words[0] if words else "%", tail[0] == " "
    if re.search(rf"\b(?:{QUALIFIERS})\b", tail) or first in ("squared", "cubed"):
        return False
    if not words or not first.isascii() or re.match(r"(?i) ?(?:[ap]\.m\b|%)", tail):
        return True
    if re.search(rf"\\(?:text|mbox|mathrm)[a-z]* ?\{{[\s~\\,]*{first}\b", typeset):
        return first not in ("e", "i", "x", "y", "z")
    if len(first) > 2:
        return bool(_known(first)) or (spaced and (is_word(first) or first[:3].isupper()))
    number = re.fullmatch(r"(?:.*=)? ?-?[\d.:]+", value)
    if len(first) == 2:  # `2mg` is a weight in mechanics
        return bool(_known(first) or first == "sq") and bool(spaced or (number and first != "mg"))
    # Between dollar signs, the m of `2 m` is a variable, as it is in `2 m g`.
    in_maths = re.fullmatch(r"\$[^$\\]*\$", typeset) or re.match(r" \w \w\b", tail)
    return bool(number and spaced and first in "mgshlLKNJWVCF" and not in_maths)


def split_unit(text: str, typeset: str) -> tuple[str, str]:
    """The value and the unit of `text`. `typeset` is the answer with its markup still on."""
    if found := re.match(NUMBER_WORD, text, re.IGNORECASE):
        text = f"{_NUMBERS[found[0].casefold().replace('-', ' ')]}{text[found.end() :]}"
    text = re.sub(r"(?i)^(?:negative|minus) (?=\d)", "-", text)
    text = _SCALED.sub(lambda n: f"{Decimal(n[1]).scaleb(_SCALES[n[2].casefold()]):f}", text)
    text = re.sub(r" \((?:approx\w*\.?|rounded|exactly)\)$", "", text)
    text = re.sub(rf"_\{{+({NUMBER_WORD})\}}+$", lambda base: f"_{_NUMBERS.get(base[1])}", text)
    text = _SIGN_FIRST.sub(r"\1\3 \2", text)
    if found := _BASE.fullmatch(text):
        return found[1], f"base {found[2] or found[3]}"
    if not (found := _TAIL.search(text)):
        return text, ""
    value, tail = text[: found.start()], found[0]
    return (value, _named(tail)) if _is_unit(value, tail, typeset) else (text, "")
