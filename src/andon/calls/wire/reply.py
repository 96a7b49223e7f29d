"""Reads what a reply used while its bytes pass by, whole or as server-sent events."""

import contextlib
import json
import math
import re

from andon.calls.wire.base import Json, Reading
from andon.calls.wire.request import WireRequest

CHARACTERS_PER_OUTPUT_TOKEN = 4
# Of a reply or an event that is larger, only the two ends are kept. The counts are in one of them.
MAX_KEPT = 4 << 20
END_KEPT = 256 << 10

_EVENT_END = re.compile(rb"\n\r?\n")


class ReplyReader:
    """Give it each chunk of one reply's body, decompressed. It never raises.

    With `hide_usage`, it leaves out the chunk that `WireRequest.body_with_usage` asked for, which
    breaks readers that did not expect it.
    """

    def __init__(
        self, request: WireRequest, status: int, content_type: str, *, hide_usage: bool = False
    ) -> None:
        self._request = request
        # A refusal is not billed.
        self._format = request.format if status < 300 else None
        self._events = "text/event-stream" in content_type.lower()
        self._hide_usage = hide_usage and self._events
        self._reading = Reading(final=status >= 300)
        # The body so far, or the event that has not ended yet.
        self._kept = bytearray()
        self._shortened = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """Returns the bytes to pass on, cut at the end of each event."""
        if not self._events:
            if self._format:
                self._keep(chunk)
            return [chunk]
        # The blank line that ends an event may have begun in the chunk before.
        before, start, pieces = bytes(self._kept[-2:]), 0, []
        for match in _EVENT_END.finditer(before + chunk):
            end = match.end() - len(before)
            pieces.append(self._take(chunk[start:end], ends=True))
            start = end
        pieces.append(self._take(chunk[start:], ends=False))
        return [piece for piece in pieces if piece]

    def finish(self) -> bytes:
        """Call it when the body has ended or was cut. Returns any bytes that were held back."""
        held = bytes(self._kept) if self._holds_back else b""
        self._read_kept()
        return held

    @property
    def model(self) -> str | None:
        """The model that answered, if the reply names it."""
        return self._reading.model

    @property
    def estimated(self) -> bool:
        """The vendor gave no last count, as when the reply was cut."""
        return not self._reading.final

    @property
    def counts(self) -> dict[str, int]:
        """Tokens, under the names that genai-prices gives them."""
        reading = self._reading
        if reading.final:
            return reading.counts
        produced = estimate_output(reading.pieces, reading.characters)
        return {
            **reading.counts,
            "input_tokens": reading.counts.get("input_tokens") or self._request.input_tokens,
            "output_tokens": max(reading.counts.get("output_tokens", 0), produced),
        }

    @property
    def _holds_back(self) -> bool:
        """An event can be hidden only if none of it has been passed on."""
        return self._hide_usage and not self._shortened

    def _take(self, piece: bytes, ends: bool) -> bytes:
        held = self._holds_back
        passed = piece
        if held:
            too_large = len(self._kept) + len(piece) > MAX_KEPT
            passed = bytes(self._kept) + piece if ends or too_large else b""
        self._keep(piece)
        if not ends:
            return passed
        hidden = self._holds_back
        event = self._read_kept()
        return b"" if hidden and event.get("usage") and not event.get("choices") else passed

    def _keep(self, piece: bytes) -> None:
        self._kept += piece
        if len(self._kept) > MAX_KEPT:
            del self._kept[END_KEPT:-END_KEPT]
            self._shortened = True

    def _read_kept(self) -> Json:
        text, shortened = self._kept.decode(errors="replace"), self._shortened
        self._kept, self._shortened = bytearray(), False
        if not self._format:
            return {}
        if self._events:
            lines = text.split("\n")
            text = "\n".join(line[5:] for line in lines if line.startswith("data:"))
        parsed: object = {}
        with contextlib.suppress(ValueError, RecursionError):
            parsed = _last_counts(text, self._format.usage_key) if shortened else json.loads(text)
        # Without `alt=sse`, Gemini streams one array.
        for reply in parsed if isinstance(parsed, list) else [parsed]:
            if isinstance(reply, dict):
                self._format.read(self._reading, reply)
        return parsed if isinstance(parsed, dict) else {}


def estimate_output(pieces: int, characters: int) -> int:
    """The tokens of streamed output, of which each piece holds at least one."""
    return max(pieces, math.ceil(characters / CHARACTERS_PER_OUTPUT_TOKEN))


def _last_counts(text: str, key: str) -> Json:
    """The last counts in JSON whose middle is missing. In a string, the quotes would be escaped."""
    found = list(re.finditer(rf'"{key}"\s*:\s*(?=\{{)', text))
    return {key: json.JSONDecoder().raw_decode(text, found[-1].end())[0]} if found else {}
