"""The process that compares answers: a JSON request a line in, true or false out.

It adds to math-verify where that accepts a wrong answer or misses a bare one.
"""

import faulthandler
import json
import logging
import os
import re
import signal
import sys
from decimal import Decimal
from itertools import accumulate
from typing import Any

# math-verify's search takes quadratic time, and its parser is slow on brackets.
REACH = 1000  # characters: the longest expression, and how far from a cue one is looked for
MAX_NESTING = 16

_CUES = (re.compile(r".*\\boxed", re.DOTALL), re.compile(r".*answer", re.DOTALL | re.IGNORECASE))
_CUT_NUMBER = re.compile(r"^[-+*/^=.,()\d\s]+")
_MARKUP = re.compile(r"\\(?:text|textbf|mathrm|mbox|boxed)\b|[{}$*]")
_LATEX_WORDS = re.compile(r"\\(?:text|textbf|mbox|begin|end)\{[^{}]*\}|\\[a-zA-Z]+")
_WORD = re.compile(r"[^\W\d_]{3,}(?:[ '-][^\W\d_]+)*")
_LEAD_IN = re.compile(r"\banswer(?: is:?|:)|####", re.IGNORECASE)
_HEDGE = re.compile(r"\d[$*]*,? or [$*]*-?\d[^\n]{0,40}$")
_BOLD = re.compile(r"(?<![\w)])\*\*(?=\S)([^*\n]{1,200})\*\*")
_SCIENTIFIC = re.compile(r"-?\d+(?:\.\d+)?[eE][-+]?\d{1,3}")


def _plain(text: str) -> str:
    return " ".join(_MARKUP.sub("", text).split()).rstrip(".").strip().casefold()


def _excerpt(text: str) -> str:
    """The parts of `text` that can hold its answer: by its last box, last "answer" and end."""
    cues = [found.end() for cue in _CUES if (found := cue.match(text))]
    spans: list[list[int]] = []
    for cue in sorted([*cues, len(text)]):
        if spans and cue - REACH <= spans[-1][1]:
            spans[-1][1] = cue + REACH
        else:
            spans.append([max(0, cue - REACH), cue + REACH])
    parts = []
    for start, end in spans:
        part = text[start:end]
        # A cut number would read as another number.
        part = _CUT_NUMBER.sub("", part) if start else part
        parts.append(_CUT_NUMBER.sub("", part[::-1])[::-1] if end < len(text) else part)
    return "\n\n".join(parts)


def _nesting(text: str) -> int:
    changes = (1 if bracket in "([{" else -1 for bracket in re.findall(r"[][(){}]", text))
    return max(accumulate(changes, lambda depth, change: max(0, depth + change), initial=0))


def _expressions(text: str, *, bare: bool) -> list[Any]:
    from math_verify import parse

    bare = bare and "\\boxed" not in text
    if bare and len(text) > REACH:
        return []
    if _nesting(text := _excerpt(text)) > MAX_NESTING:
        return []
    if bare:
        text = text.rstrip(".").strip("$")
        text = f"{Decimal(text):f}" if _SCIENTIFIC.fullmatch(text) else text
        text = re.sub(r"\^(-?\d+)", r"^{\1}", text)
        text = f"\\boxed{{{text}}}"
    return parse(text, parsing_timeout=None)


def _same_size(gold: Any, given: Any) -> bool:
    """math-verify's tolerances are absolute, so to it all tiny numbers are equal."""
    import sympy

    a, b = (side.rhs if isinstance(side, sympy.Eq) else side for side in (gold, given))
    if not all(isinstance(x, sympy.Expr) and x.is_number and x.is_finite for x in (a, b)):
        return True
    if a.has(sympy.UnevaluatedExpr) or b.has(sympy.UnevaluatedExpr):  # 10% also matches 10
        return True
    tolerance = 1e-4 if a.has(sympy.Float) or b.has(sympy.Float) else 1e-25
    a, b = a.evalf(40), b.evalf(40)
    return bool(abs(a - b) <= tolerance * max(abs(a), abs(b)))


def judge(completion: str, answer: str) -> bool:
    from math_verify import verify

    text = _BOLD.sub(r"\1", completion).strip()
    boxed = "\\boxed" in text
    if not text or (not boxed and _HEDGE.search(text)):
        return False
    final = _LEAD_IN.split(text)[-1].strip()
    if "".join(final.split()) == "".join(answer.split()):
        return True
    # Without prose it is one expression: searching \sqrt{2} for a number would find 2.
    bare = not (boxed or re.search(r"[^\W\d_]{2}|\n|\$.*\$.|\\[(\[]", _LATEX_WORDS.sub("", final)))
    given = _expressions(final if bare else text, bare=bare)
    if _WORD.fullmatch(word := _plain(answer)):
        # As a product of symbols, a word would equal its anagrams.
        return word in [_plain(found) for found in (final, *given) if isinstance(found, str)]
    return any(
        verify(gold, found, numeric_precision=50, timeout_seconds=None) and _same_size(gold, found)
        for gold in _expressions(answer, bare=True)
        for found in given
    )


def main() -> None:
    try:
        import math_verify  # noqa: F401
    except ImportError as error:
        print(error, flush=True)
        return
    logging.disable(logging.CRITICAL)
    # A scheduler sends this to every process, and a run then finishes its step on these verdicts.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":
        import resource

        limit = resource.getrlimit(resource.RLIMIT_DATA)[1]
        if limit == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, limit))
    judge("The answer is $\\frac{1}{2}$", "0.5")  # builds the parsers before any deadline runs
    print("ready", flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            completion, answer, timeout = json.loads(line)
            # This watchdog is a C thread, so it also ends a loop that never releases the GIL.
            faulthandler.dump_traceback_later(timeout, exit=True, file=nowhere)
            try:
                verdict = judge(completion, answer)
            except Exception:  # sympy raises errors of every kind on malformed maths
                verdict = False
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
