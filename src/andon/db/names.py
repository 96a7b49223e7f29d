"""One spelling for names that ignore case, the same in Python and in SQL."""

import unicodedata
from functools import cache

SPACES = " \t\n\r\f\v\x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(
    map(chr, range(0x2000, 0x200C))
)


@cache
def lower_case() -> dict[int, str]:
    """Capital to small letters. SQL gets this table too, as its lower() depends on the locale.

    Only letters of Unicode 3.2, so that every release of Python gives the same table.
    """
    old = unicodedata.ucd_3_2_0
    pairs = ((code, chr(code).lower()) for code in (*range(0x2500), *range(0xFF21, 0xFF3B)))
    table = {
        code: small
        for code, small in pairs
        if len(small) == 1
        and small != chr(code)
        and "Cn" not in (old.category(chr(code)), old.category(small))
    }
    return table | {0x3C2: "\u03c3"}  # The final sigma has no capital of its own.


def fold(name: str) -> str:
    name = name.strip(SPACES)
    if name.isascii():
        return name.lower()
    return unicodedata.normalize("NFC", name).translate(lower_case())
