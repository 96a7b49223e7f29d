"""A job's result: equal to what its handler returned if it has a hint, and else in its JSON form.

Where the hint would rebuild something else, such as a base class, the JSON form is followed by a
tab and a copy that names its types. SQL's readers get only the first; see `andon._json_form`.
"""

from collections.abc import Callable
from typing import Any

import msgspec

from andon.errors import UsageError
from andon.queue import codec, typed_json

WHAT = "the job's result"
_SCALARS = (str, int, float, bool)


def dump(value: object, hint: object) -> str:
    if hint is Any or (hint is type(value) and hint in _SCALARS):
        return codec.dump_unmasked(value, WHAT)
    try:
        plain = codec.dump(value, WHAT)
    except UsageError:
        typed = typed_json.dump(value, WHAT)
        return f"{codec.dump(typed_json.json_form(typed), WHAT)}\t{typed}"
    form = codec.parse(plain)
    try:
        changed = bool(codec.difference(value, codec.convert(form, hint)))
    except (TypeError, msgspec.ValidationError):
        # It does not fit its hint, so it would come back plain.
        changed = not codec.equal(value, form)
    if changed:
        return f"{plain}\t{typed_json.dump(value, WHAT)}"
    return plain


def load(stored: str | None, hint: object, make_job: Callable[[int], object]) -> Any:
    plain, _, typed = (stored or "null").partition("\t")
    if typed and hint is not Any:
        return typed_json.load(typed, make_job)
    return codec.load(plain, hint)
