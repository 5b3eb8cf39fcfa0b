"""Decides which web pages may use a listener, and what an HTTP request may do."""

import ipaddress
from base64 import b64decode
from typing import cast

from aiohttp import hdrs, web

from ppmq.config.listeners import ANY_ORIGIN, HttpSettings, Origin, parse_origin
from ppmq.daemon.auth.authenticator import Authenticator
from ppmq.daemon.net.layer import Layer
from ppmq.engine.core.access import Access
from ppmq.protocol.errors import Code, Refused, quoted

# Nobody can register a public name under these domains.
_PRIVATE_DOMAINS = (".localhost", ".local", ".internal", ".home.arpa")
_CHALLENGE = {"WWW-Authenticate": 'Basic realm="ppmq", charset="UTF-8"'}


class Guard:
    """Checks the requests of one listener. Its methods raise the HTTP error that refuses a request."""

    def __init__(self, listener: HttpSettings, authenticator: Authenticator) -> None:
        self._listener, self._authenticator = listener, authenticator

    @property
    def _open_to_all(self) -> bool:
        return ANY_ORIGIN in self._authenticator.current(self._listener).origins

    @property
    def _origins(self) -> set[Origin]:
        return set(filter(None, map(parse_origin, self._authenticator.current(self._listener).origins)))

    def check_origin(self, request: web.Request, logged_in: bool = False) -> None:
        """Check the Origin of a WebSocket or a POST, since a browser lets any page send those.

        Other programs send no Origin. "*" does not hold for a request that is `logged_in`, because a browser
        adds the password that it remembers to the requests of any page. So it does its certificate.
        """
        logged_in = logged_in or cast(Layer, request.transport).info.common_names is not None
        text, open_to_all = request.headers.get(hdrs.ORIGIN), self._open_to_all and not logged_in
        if text is None or open_to_all or (origin := parse_origin(text)) in self._origins:
            return
        # Even if we have no TLS, a proxy in front of us may have it.
        scheme = "https" if request.secure or not origin else origin.scheme
        own = origin is not None and origin == parse_origin(f"{scheme}://{request.host}")
        if not own or (self._authenticator.anonymous and self._may_be_rebound(request)):
            raise web.HTTPForbidden(
                text=f"pages of {quoted(text)} may not connect; add that to Http.Origins\n"
            )

    async def access(self, request: web.Request) -> Access:
        """Return the rights of the request's certificate or Basic credentials, or else those of Anonymous."""
        if (common_names := cast(Layer, request.transport).info.common_names) is not None:
            try:
                return self._authenticator.of_certificate(common_names)
            except Refused as refusal:
                raise web.HTTPForbidden(text=f"{refusal.message}\n") from None
        header = request.headers.get(hdrs.AUTHORIZATION)
        if header is None:
            if self._authenticator.anonymous is None:
                raise unauthorized("log in with HTTP Basic")
            if self._may_be_rebound(request):
                raise unauthorized(f"log in, or add the host {quoted(request.host)} to Http.Origins")
            return self._authenticator.anonymous
        try:
            return await self._authenticator.log_in(
                *_credentials(header), cast(Layer, request.transport).info.slot.host
            )
        except Refused as refusal:
            if refusal.code == Code.UNAVAILABLE:
                raise web.HTTPServiceUnavailable(text=f"{refusal.message}\n") from None
            raise unauthorized(refusal.message) from None

    async def monitor(self, request: web.Request) -> Access:
        """Return the rights as `access` does, and refuse the request unless they include Monitor."""
        access = await self.access(request)
        if access.monitor or access.admin:
            return access
        if hdrs.AUTHORIZATION in request.headers:
            raise web.HTTPForbidden(text="this page needs Monitor\n")
        raise unauthorized("this page needs Monitor; log in with HTTP Basic")

    def _may_be_rebound(self, request: web.Request) -> bool:
        """Return whether the request may come from DNS rebinding.

        Whoever owns a public name can point it at us, and so make their page seem one of ours. Under TLS the
        browser would notice.
        """
        if self._open_to_all or request.secure:
            return False
        named = parse_origin(f"http://{request.host}")
        if named is None:
            return True
        names = {self._listener.host_and_port()[0], *(origin.host for origin in self._origins)}
        if named.host in names or "." not in named.host or named.host.endswith(_PRIVATE_DOMAINS):
            return False
        try:
            ipaddress.ip_address(named.host)
        except ValueError:
            return True
        return False


def _credentials(header: str) -> tuple[str, str]:
    try:
        scheme, encoded = header.split()
        user, password = b64decode(encoded, validate=True).decode().split(":", 1)
    except ValueError:
        scheme = ""
    if scheme.lower() != "basic":
        raise unauthorized("Authorization must be Basic, with user:password in UTF-8")
    return user, password


def unauthorized(cause: str) -> web.HTTPUnauthorized:
    return web.HTTPUnauthorized(text=f"{cause}\n", headers=_CHALLENGE)
