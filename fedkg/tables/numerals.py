"""One number, as people write it."""

import functools
import math
import re

BLANKS = frozenset({"", "na", "nan", "<na>", "null", "none", "\\n"})
"""What R, pandas and databases write for a missing value."""
TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_CURRENCY = "$€£¥₹"
_PLAIN = str.maketrans({"\u2212": "-", "\u2019": "'", "\xa0": " ", "\u202f": " ", "\u2009": " "})
_OTHER_MARK = {".": ",", ",": "."}


@functools.cache
def _grammar(mark: str) -> re.Pattern[str]:
    gap, point = f"[{_OTHER_MARK[mark]} ']", re.escape(mark)
    whole = rf"[1-9]\d{{0,2}}(?:{gap}\d{{3}})+|[1-9]\d?(?:{gap}\d\d)+{gap}\d{{3}}|\d+"
    return re.compile(
        rf"(?P<before>[-+(]?[{_CURRENCY}]? ?-?)"
        rf"(?P<digits>(?:{whole})(?:{point}\d*)?|{point}\d+)(?P<exponent>[eE][-+]?\d+)?"
        rf"(?P<after> ?[{_CURRENCY}%]?[-)]?)"
    )


def parse_number(text: str, mark: str) -> float:
    """NaN if blank, and infinite if unreadable."""
    word = text.translate(_PLAIN).strip().lower()
    if word in BLANKS or word in TRUTHS:
        return TRUTHS.get(word, math.nan)
    if not (parts := _grammar(mark).fullmatch(word)):
        return math.inf
    signs = re.sub(r"[^-()]", "", parts["before"] + parts["after"])
    if signs not in ("", "-", "()"):
        return math.inf
    digits = re.sub(f"[{_OTHER_MARK[mark]} ']", "", parts["digits"]).replace(mark, ".")
    number = float(digits + (parts["exponent"] or "")) / (100 if "%" in word else 1)
    return -number if signs else number
