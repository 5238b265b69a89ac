"""The process that runs math-verify: a JSON pair of LaTeX expressions a line in, a verdict out.

It runs as a script and imports nothing of rlkern, so that it starts quickly.
"""

import faulthandler
import json
import logging
import os
import re
import signal
import sys
from functools import lru_cache
from typing import Any


@lru_cache(maxsize=1024)
def _parsed(latex: str) -> Any:
    """math-verify's own parser, without its steps that drop trailing letters and letter case."""
    import sympy
    from latex2sympy2_extended import latex2sympy
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig
    from math_verify.grader import should_treat_as_complex

    if len(pieces := re.split(r"\\c[ua]p", latex)) > 1 and re.search(r"[<>]|\\[lg]e\b", latex):
        combine = sympy.Union if r"\cup" in latex else sympy.Intersection
        return combine(*(_parsed(piece).as_set() for piece in pieces))
    return latex2sympy(
        latex,
        is_real=not should_treat_as_complex(latex),
        normalization_config=None,
        conversion_config=ConversionConfig(lowercase_symbols=False),
    )


def _may_be_equal(gold: Any, given: Any) -> bool:
    """Whether two expressions are close at one point, as equivalent ones are.

    math-verify's tolerances are absolute, so to it all tiny numbers are equal. This test is also
    much quicker than its failure to simplify a difference to 0.
    """
    import sympy

    if isinstance(gold, sympy.Eq) and isinstance(given, sympy.Eq):
        if gold.lhs != given.lhs:  # solving equations in other unknowns can take minutes
            return bool(gold.free_symbols == given.free_symbols)
        gold, given = gold.rhs, given.rhs
    if not all(isinstance(x, sympy.Expr) and not x.is_Matrix for x in (gold, given)):
        return True
    symbols = sorted(gold.free_symbols | given.free_symbols, key=str)
    point = {symbol: sympy.Rational(17 + 3 * i, 13) for i, symbol in enumerate(symbols)}
    if any(x.has(sympy.Derivative, sympy.Integral, sympy.Sum) for x in (gold, given)):
        return True
    a, b = (x.evalf(40, subs=point) for x in (gold, given))
    if not all(x.is_number and x.is_finite for x in (a, b)):
        return True
    if 0 in (a, b):  # the other may be a sum that cancels
        return bool(symbols) or (gold.is_zero is not False and given.is_zero is not False)
    tolerance = 1e-4 if gold.has(sympy.Float) or given.has(sympy.Float) else 1e-25
    return bool(abs(a - b) <= tolerance * max(abs(a), abs(b)))


def _verified(gold: Any, given: Any) -> bool:
    from math_verify import verify

    return _may_be_equal(gold, given) and verify(
        gold, given, numeric_precision=50, allow_set_relation_comp=True, timeout_seconds=None
    )


def equivalent(gold_latex: str, given_latex: str) -> bool:
    import sympy

    gold, given = _parsed(gold_latex), _parsed(given_latex)
    if isinstance(given, sympy.FiniteSet) and isinstance(gold, sympy.Expr):
        return bool(given.args) and all(_verified(gold, form) for form in given.args)
    if _verified(gold, given):
        return True
    # The parser reads i as a variable, and tells a real x from a complex one.
    symbols = gold.free_symbols | given.free_symbols
    merged = {x: sympy.I if x.name == "i" else sympy.Symbol(x.name, real=True) for x in symbols}
    return set(merged.values()) != symbols and _verified(gold.subs(merged), given.subs(merged))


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
    equivalent(r"\frac{1}{2}", "0.5")  # builds the parser before any deadline runs
    print("ready", flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            gold, given, timeout = json.loads(line)
            # This watchdog is a C thread, so it ends an endless check even if the caller has died.
            faulthandler.dump_traceback_later(timeout, exit=True, file=nowhere)
            try:
                verdict: bool | None = equivalent(gold, given)
            except MemoryError:
                verdict = None
            except Exception:  # sympy raises errors of every kind on malformed maths
                verdict = False
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(verdict), flush=True)


if __name__ == "__main__":
    main()
