"""What a model is sent, as bytes and as digests."""

import hashlib
import json

from pydantic_core import to_json


def content_of(*values: object) -> bytes:
    """JSON of what a model is sent, to measure or to digest."""
    try:
        return to_json(values, fallback=str, bytes_mode="base64")
    except ValueError:  # A lone surrogate, or a cycle.
        return ascii(values).encode()


def request_digest(request: bytes) -> str:
    return hashlib.sha256(request).hexdigest()[:32]


def digest(value: object) -> str:
    text = json.dumps(value, sort_keys=True, default=repr, skipkeys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]
