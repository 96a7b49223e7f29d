"""List prices, from the data that comes with genai-prices. Nothing is fetched.

The library takes half a second to import, so it is loaded with the first call to a model.
"""

import re
import time
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any

from andon.db.names import fold

# What the quick sum below covers. The library prices anything else.
COMMON_COUNTS = frozenset(
    {"input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens"}
)
PER_TOKEN = Decimal("0.000001")

# A date, a revision or a channel, which names a version of the same model.
_VERSION = re.compile(
    r"(?:[-@](?:20\d\d-?\d\d-?\d\d|\d\d-\d\d|\d\d-20\d\d|\d{4}|0\d\d|v\d(?::\d)?|latest|preview|exp))+$"
)
_OWNER = re.compile(r"^(?:.*/|(?:[a-z-]+\.)?(?:anthropic|amazon|meta|mistral|cohere|openai)\.)")


def family(model: str) -> str:
    """A model's name without its vendor and its version."""
    return _VERSION.sub("", _OWNER.sub("", fold(model)))


class ListPrice:
    """Works out what one model's tokens cost. The library would take most of a call's own time."""

    def __init__(self, price: Any) -> None:
        self._price = price
        self._input = price.input_mtok or 0
        self._output = price.output_mtok or 0
        read, write = price.cache_read_mtok, price.cache_write_mtok
        self._read = self._input if read is None else read
        self._write = self._input if write is None else write
        self._request = (price.requests_kcount or Decimal(0)) / 1000

    def of(self, counts: Mapping[str, int]) -> Decimal:
        """Input tokens include those that were read from a cache or written to one."""
        if any(number and unit not in COMMON_COUNTS for unit, number in counts.items()):
            from genai_prices import Usage

            try:
                return self._price.calc_price(Usage(**counts))["total_price"]  # type: ignore[no-any-return]
            except ValueError:
                pass  # It is not known how the counts overlap, so each token is a plain one.
        total = counts.get("input_tokens", 0)
        read, written = counts.get("cache_read_tokens", 0), counts.get("cache_write_tokens", 0)
        tokens = (
            _rate(self._input, total) * max(total - read - written, 0)
            + _rate(self._read, total) * read
            + _rate(self._write, total) * written
            + _rate(self._output, total) * counts.get("output_tokens", 0)
        )
        return tokens * PER_TOKEN + self._request  # type: ignore[no-any-return]

    def __str__(self) -> str:
        return str(self._price)


def _rate(price: Any, input_tokens: int) -> Any:
    """Some models charge more for every token once the input is long."""
    if isinstance(price, Decimal | int):
        return price
    return next((tier.price for tier in price.tiers[::-1] if input_tokens > tier.start), price.base)


def list_price(model: str, vendor: str | None = None) -> ListPrice | None:
    """None if the list lacks this very model, or has no price for its tokens."""
    # Some prices change with the date or the time of day, always on a quarter of an hour.
    return _list_price(model, vendor, int(time.time() // 900))


@lru_cache(maxsize=1024)
def _list_price(model: str, vendor: str | None, _quarter: int) -> ListPrice | None:
    from genai_prices.data_snapshot import get_snapshot

    name = fold(model)
    owner, _, bare = name.rpartition("/")
    # Many vendors speak OpenAI's format, so the vendor that a request seems to be for is only a
    # hint.
    for provider, ref in (
        (vendor, name),
        (owner, bare),
        (None, name),
        (vendor, bare),
        (None, bare),
        ("aws" if _OWNER.match(bare) else None, bare),
    ):
        try:
            _, info = get_snapshot().find_provider_model(ref, None, provider or None, None)
        except LookupError:
            continue
        price = info.get_prices(datetime.now(UTC))
        if _is_named(info, ref) and (price.input_mtok or price.output_mtok):
            return ListPrice(price)
    return None


def _is_named(info: Any, name: str) -> bool:
    """The library also takes any name that begins like a model's, such as a successor's."""
    known = {family(each) for each in (info.id, *_spellings(info.match, name))}
    return family(name) in known


def _spellings(clause: Any, name: str) -> Iterator[str]:
    for key, value in vars(clause).items():
        if isinstance(value, list):
            for inner in value:
                yield from _spellings(inner, name)
        elif key != "regex":
            yield value.rstrip("-")
        elif re.fullmatch(value, name):
            yield name
