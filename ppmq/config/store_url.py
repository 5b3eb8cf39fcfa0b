"""This parses the URL of `Store`. No error quotes any of it, as a typo can put the password in any part."""

import re
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from msgspec import Struct

from ppmq.config import secrets
from ppmq.protocol.times import parse_duration_ns

KINDS = {
    "postgresql": "postgresql",
    "postgres": "postgresql",
    "mysql": "mysql",
    "mariadb": "mysql",
    "redis": "redis",
    "rediss": "redis",
}
_OPTIONS = ("unix_socket", "ssl_ca", "ssl_cert", "ssl_key")  # PostgreSQL takes libpq's options instead.
_HOST_LIST = re.compile(r"postgres(ql)?://([^/?#]*@)?+(?P<hosts>[^/?#]*:[^/?#]*,[^/?#]*|[^/?#]*,\[[^/?#]*)")


class StoreUrl(Struct, frozen=True):
    scheme: str
    host: str | None
    port: int | None
    user: str | None
    password: str | None
    database: str | None
    prefix: str  # The names of our tables or keys begin with this.
    timeout_s: float
    options: dict[str, str]
    hosts: tuple[tuple[str, int | None], ...] = ()  # libpq's list of hosts, which replaces host and port.

    @property
    def kind(self) -> str:
        """The kind is the name of the store's extra, and of its module under ppmq/storage."""
        return KINDS[self.scheme]

    def __repr__(self) -> str:
        """Say which store it is, without the credentials."""
        host = self.options.get("unix_socket") or self.options.get("host") or self.host or ""
        servers = ",".join(
            (f"[{name}]" if ":" in name else name) + (f":{port}" if port else "")
            for name, port in self.hosts or [(host, self.port)]
        )
        place = quote(f"{servers}/{self.database or ''}", safe="/:[],")
        return f"{self.scheme}://{place}{'' if self.prefix == 'ppmq' else f'?prefix={self.prefix}'}"

    def scrub(self, text: str) -> str:
        """Return a driver's message as one line, without any secret that it repeats."""
        hidden = [self.password, *(value for name, value in self.options.items() if "password" in name)]
        for secret in filter(None, hidden):
            text = text.replace(secret, "***")
        return " ".join(text.split())


def check(text: str) -> None:
    """Raise ValueError for what is wrong whatever the secrets turn out to be."""
    if (sample := secrets.sample_url(text)) is not None:
        _parse(sample)


def resolve(text: str) -> StoreUrl:
    """Parse the URL with its secrets filled in, or raise ValueError."""
    return _parse(secrets.resolve_url(text))


def _parse(text: str) -> StoreUrl:
    escape = "write / ? # @ [ ] in a password as %2F %3F %23 %40 %5B %5D"
    try:
        text, hosts = _take_hosts(text)
        url = urlsplit(text)
        port, options = url.port, dict(parse_qsl(url.query, strict_parsing=True))
    except ValueError:
        raise ValueError(f"expected SCHEME://USER:PASSWORD@HOST:PORT/DATABASE?NAME=VALUE; {escape}") from None
    if url.scheme not in KINDS or "://" not in text:
        raise ValueError("expected a URL that starts with postgresql://, mysql://, redis:// or rediss://")
    if url.fragment or "@" in url.path + url.query:
        raise ValueError(f"the URL has a stray @ or #; {escape}")
    kind, database, prefix = KINDS[url.scheme], unquote(url.path[1:]), options.pop("prefix", "ppmq")
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", prefix):
        raise ValueError("prefix must be a small letter, then up to 39 small letters, digits and _")
    try:
        timeout_s = parse_duration_ns(options.pop("timeout", "5s")) / 1e9
    except ValueError:
        timeout_s = 0
    if not 0 < timeout_s <= 3600:
        raise ValueError("timeout must be a duration such as 5s, of at most 1h")
    if kind != "postgresql" and not options.keys() <= set(_OPTIONS):
        raise ValueError(f"the options of a {kind} URL are prefix, timeout, {', '.join(_OPTIONS)}")
    if kind == "mysql" and not database:
        raise ValueError("a mysql URL must name its database, as in mysql://HOST/DATABASE")
    if kind == "redis" and not re.fullmatch(r"[0-9]{0,9}", database):
        raise ValueError("a Redis database is a number, as in redis://HOST/0")
    if url.scheme == "redis" and any(name.startswith("ssl_") for name in options):
        raise ValueError("TLS to Redis needs rediss://")
    host, user, password = (
        unquote(part) if part else None for part in (url.hostname, url.username, url.password)
    )
    return StoreUrl(
        url.scheme, host, port, user, password, database or None, prefix, timeout_s, options, hosts
    )


def _take_hosts(text: str) -> tuple[str, tuple[tuple[str, int | None], ...]]:
    """Take a list such as a:5432,b:5433 out of a PostgreSQL URL, since urlsplit knows only one port."""
    found = _HOST_LIST.match(text)
    if found is None:
        return text, ()
    servers = [urlsplit(f"//{server}") for server in found["hosts"].split(",")]
    hosts = tuple((unquote(server.hostname or ""), server.port) for server in servers)
    return text[: found.start("hosts")] + text[found.end("hosts") :], hosts
