"""Where a program's model requests would have gone, and the variables that bring them here."""

import secrets
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

import msgspec

from andon.calls.program import GATEWAY_VARIABLE
from andon.errors import UsageError

HOST = "127.0.0.1"
ANTHROPIC = "https://api.anthropic.com"

# Each variable's vendor and default. LangChain and others prefer those without a default, so one
# that is set would lead around the gateway.
VARIABLES = {
    "OPENAI_BASE_URL": ("openai", "https://api.openai.com/v1"),
    "OPENAI_API_BASE": ("openai", ""),
    "ANTHROPIC_BASE_URL": ("anthropic", ANTHROPIC),
    "ANTHROPIC_API_URL": ("anthropic", ""),
    "ANTHROPIC_API_BASE": ("anthropic", ""),
}


class Route(msgspec.Struct, frozen=True):
    """Leads the requests under one secret path to one fixed upstream."""

    variable: str
    vendor: str
    upstream: str
    # Other users of the machine can reach loopback, but cannot read the program's environment.
    secret: str

    def url(self, path: str, query: str) -> str:
        """The upstream's URL for what follows the secret."""
        base = urlsplit(self.upstream)
        if self.upstream.rstrip("/") == ANTHROPIC and not path.startswith(("/v1/", "/api/")):
            # The Vercel AI SDK leaves the version out unless it sees the vendor's own address.
            path = f"/v1{path}"
        query = "&".join(filter(None, (base.query, query)))
        return base._replace(path=base.path.rstrip("/") + path, query=query).geturl()

    @property
    def host(self) -> str:
        """All that may be shown of the upstream, whose URL can hold a key."""
        return urlsplit(self.upstream).netloc.rpartition("@")[2]


def read_routes(environment: Mapping[str, str]) -> list[Route]:
    routes = []
    for variable, (vendor, default) in VARIABLES.items():
        if upstream := environment.get(variable, "").strip() or default:
            if not _is_url(upstream):
                raise UsageError(
                    f"{variable} must be a URL that begins with http:// or https://, as the "
                    "gateway forwards to it. Correct it, or unset it."
                )
            routes.append(Route(variable, vendor, upstream, secrets.token_hex(16)))
    return routes


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def redirect(environment: Mapping[str, str], routes: Sequence[Route], port: int) -> dict[str, str]:
    """The variables that point a program at the gateway."""
    changes = {route.variable: f"http://{HOST}:{port}/{route.secret}" for route in routes}
    changes[GATEWAY_VARIABLE] = changes["OPENAI_BASE_URL"]
    if any(name.lower() in ("http_proxy", "all_proxy") for name in environment):
        # Or the program would hand its requests, and its keys, to the proxy in the clear.
        for name, other in (("no_proxy", "NO_PROXY"), ("NO_PROXY", "no_proxy")):
            spared = environment.get(name) or environment.get(other, "")
            changes[name] = spared if spared == "*" else f"{spared},{HOST}".lstrip(",")
    return changes
