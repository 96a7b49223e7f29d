"""Templates, and the one style sheet and script that the content policy allows."""

import base64
import hashlib
import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from importlib import resources

import jinja2
from markupsafe import Markup, escape

from andon.calls.balance import amount, terms
from andon.db.money import show_dollars
from andon.errors import AndonError
from andon.observe.text import printable
from andon.queue import words

LONGEST_SHOWN = 20_000

# Inlined in each page, so that the sign-in form is the only thing served without a token.
STYLE, SCRIPT = (
    Markup((resources.files("andon.web") / name).read_text("utf-8"))
    for name in ("board.css", "board.js")
)


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


POLICY = (
    f"default-src 'none'; style-src {_hash(STYLE)}; script-src {_hash(SCRIPT)}; img-src data:; "
    "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)


def _shown(value: object) -> object:
    """Characters that would hide or reorder the text around them are spelled out."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value.replace("\r\n", "\n"), keep="\n\t")
    return "" if value is None else value


def _time(at: datetime, text: str) -> Markup:
    html = Markup('<time datetime="{}" title="{}">{}</time>')
    return html.format(at.isoformat(), words.moment(at), text)


def relative(at: datetime) -> Markup:
    passed = (datetime.now(UTC) - at).total_seconds()
    return _time(at, f"{roughly(passed)} ago" if passed > -1 else f"in {roughly(-passed)}")


def roughly(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{round(seconds / size)} {unit}"
    return f"{max(round(seconds), 0)} s"


def offset(at: datetime, origin: datetime) -> Markup:
    """The time since `origin`, precise enough to tell what came first."""
    apart = (at - origin).total_seconds()
    return _time(at, ("\N{MINUS SIGN}" if apart < 0 else "+") + length_of_time(abs(apart)))


def length_of_time(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 100:
        return f"{seconds:.2f} s"
    return str(timedelta(seconds=int(seconds))) if seconds < 86400 else words.span(seconds)


def compact(number: int) -> str:
    for unit, size in (("B", 10**9), ("M", 10**6)):
        if number >= size:
            return f"{number / size:,.1f}{unit}"
    return f"{number:,}"


def figure(number: int, exact: bool = True) -> str:
    """An estimate is rounded to three digits."""
    if exact or not number:
        return f"{number:,}"
    return f"\N{ALMOST EQUAL TO}{round(number, min(3 - len(str(number)), 0)):,}"


def as_json(value: object, whole: bool = False) -> str:
    text = json.dumps(value, ensure_ascii=False, indent=2)
    return text if whole else clip(text)


def clip(text: str) -> str:
    """Cut long text in the middle, as a traceback's last frames matter most."""
    if (left_out := len(text) - LONGEST_SHOWN) <= 0:
        return text
    half = LONGEST_SHOWN // 2
    return f"{text[:half]}\n… {left_out:,} characters left out …\n{text[-half:]}"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "." * (text[-1:] not in ".?!")


_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("andon.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_shown,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {"style": STYLE, "script": SCRIPT, "now": lambda: datetime.now(UTC)}
_templates.globals |= {"amount": amount, "terms": terms}
_templates.tests["error"] = lambda value: isinstance(value, AndonError)
_templates.filters |= {
    "relative": relative,
    "offset": offset,
    "figure": figure,
    "compact": compact,
    "dollars": lambda usd: show_dollars(Decimal(usd)),
    "length_of_time": length_of_time,
    "json": as_json,
    "clip": clip,
    "sentence": sentence,
    # For a field's value. It is sent back, so `_shown` must not change any character of it.
    "verbatim": escape,
    "moment": words.moment,
    "roughly": roughly,
    "step": words.step_name,
    "many": words.count,
}


def page(template: str, **context: object) -> str:
    return _templates.get_template(template).render(context)
