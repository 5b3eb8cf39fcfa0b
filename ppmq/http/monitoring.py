"""Serves the paths that need Monitor: the status page, what it polls and does, and /metrics."""

import asyncio
import hashlib
from base64 import b64encode
from collections.abc import Awaitable, Callable, Hashable
from importlib.resources import files
from typing import Any

from aiohttp import web
from msgspec import ValidationError, convert, json

from ppmq.daemon.internal_request import Caller
from ppmq.daemon.server import Daemon
from ppmq.engine.core.access import ANONYMOUS
from ppmq.http import metrics, responses
from ppmq.http.connection import HttpConnection
from ppmq.http.guard import Guard, unauthorized
from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.frames import Frame

_OTHER_TOPICS = 1000  # Topics without a subscriber are added to a reply until it has this many.
_LISTED_MESSAGES = 20
_SCRIPTS = ("elements.js", "figures.js", "charts.js", "tables.js", "overview.js", "queue.js", "status.js")
# Only our own page can send this header, since we allow it to no other origin.
_OWN_PAGE = "X-Ppmq-Page"


def routes(daemon: Daemon, guard: Guard) -> list[web.RouteDef]:
    paths = _Paths(daemon, guard)
    return [
        web.get("/", paths.page),
        web.get("/login", paths.login),
        web.get("/stats", paths.stats),
        web.get("/metrics", paths.metrics),
        web.get("/queue/{command:peek|dead}", paths.messages),
        web.post("/queue/{command:redrive|purge|pause|resume}", paths.mend),
    ]


class _Paths:
    """Each handler gives the engine a frame with the client's own rights, so the engine decides."""

    def __init__(self, daemon: Daemon, guard: Guard) -> None:
        self._daemon, self._guard = daemon, guard
        self._html, self._policy = _page()
        self._making: dict[Hashable, asyncio.Task[bytes | Refused]] = {}

    async def page(self, request: web.Request) -> web.Response:
        access = await self._guard.access(request)
        if not (access.monitor or access.admin):
            # After a 403, a browser would send the same password for ever, and never ask again.
            raise unauthorized("this page needs Monitor; log in as a user who has it")
        headers = {"Content-Security-Policy": self._policy, "Referrer-Policy": "no-referrer"}
        return web.Response(text=self._html, content_type="text/html", headers=responses.PRIVATE | headers)

    async def login(self, request: web.Request) -> web.Response:
        """Have the browser ask for a password, until it has that of a user other than the query's `not`."""
        access = await self._guard.access(request)
        if access.user in (ANONYMOUS, request.query.get("not")):
            raise unauthorized("log in as another user, or go back")
        raise web.HTTPSeeOther("./", headers=responses.PRIVATE)

    async def stats(self, request: web.Request) -> web.Response:
        caller = await self._caller(request)
        access = caller.access
        frame = _frame(
            request, ("search", "sessions"), command="STATS", overview=True, limit=_OTHER_TOPICS, dead=True
        )
        key = access, frame.search, frame.sessions
        stats = await self._shared(key, lambda: self._daemon.ask(frame, caller))
        viewer = {"user": None if access.user == ANONYMOUS else access.user, "admin": access.admin}
        return responses.of_reply(b'{"viewer":%b,%b' % (json.encode(viewer), stats[1:]))

    async def metrics(self, request: web.Request) -> web.Response:
        async def make() -> bytes:
            stats = await self._daemon.own_stats(Frame(command="STATS", overview=True, limit=_OTHER_TOPICS))
            return await asyncio.to_thread(metrics.render, stats)

        await self._guard.monitor(request)
        headers = responses.PRIVATE | {"Content-Type": metrics.CONTENT_TYPE}
        return web.Response(body=await self._shared("metrics", make), headers=headers)

    async def messages(self, request: web.Request) -> web.Response:
        caller, command = await self._caller(request), request.match_info["command"]
        frame = _frame(
            request,
            ("topic", "subscriber", "after"),
            command=command,
            limit=_LISTED_MESSAGES,
            reverse=command == "dead",
        )
        return await self._ask(frame, caller)

    async def mend(self, request: web.Request) -> web.Response:
        self._guard.check_origin(request, logged_in=True)
        if _OWN_PAGE not in request.headers:
            raise web.HTTPForbidden(text=f"only the status page may do this, with the header {_OWN_PAGE}\n")
        caller, names = await self._caller(request), ("topic", "subscriber", "epoch", "dead", "offset")
        frame = _frame(request, names, command=request.match_info["command"], id=0)
        if frame.offset is not None and request.match_info["command"] == "redrive":
            frame.keys = [frame.offset]
        return await self._ask(frame, caller)

    async def _caller(self, request: web.Request) -> Caller:
        host = HttpConnection.of(request).info.slot.host
        return Caller(host, await self._guard.monitor(request))

    async def _ask(self, frame: Frame, caller: Caller) -> web.Response:
        try:
            return responses.of_reply(await self._daemon.ask(frame, caller))
        except Refused as refusal:
            return responses.of_refusal(refusal)

    async def _shared(self, key: Hashable, make: Callable[[], Awaitable[bytes]]) -> bytes:
        """Let overlapping requests for the same thing share one STATS, so that many cost no more than one."""

        async def made() -> bytes | Refused:
            try:
                return await make()
            except Refused as refusal:
                return refusal
            finally:
                del self._making[key]

        if key not in self._making:
            self._making[key] = asyncio.create_task(made())
        body = await asyncio.shield(self._making[key])
        if isinstance(body, Refused):
            failure = web.HTTPBadRequest if body.code == Code.INVALID else web.HTTPServiceUnavailable
            raise failure(text=f"{body.message}\n")
        return body


def _frame(request: web.Request, names: tuple[str, ...], **fixed: Any) -> Frame:
    """Make a frame of the fixed fields, and those of the query that have these names."""
    given = {name: request.query[name] for name in names if name in request.query}
    try:
        return convert(given | fixed, Frame, strict=False)
    except ValidationError as error:
        raise web.HTTPBadRequest(text=f"bad query: {error}\n") from None


def _page() -> tuple[str, str]:
    """Return the status page, and a Content-Security-Policy that allows only its own script and style."""
    folder = files("ppmq.http") / "page"
    html, allowed = (folder / "index.html").read_text("utf-8"), ""
    for tag, names in (("style", ("status.css",)), ("script", _SCRIPTS)):
        text = "\n".join((folder / name).read_text("utf-8") for name in names)
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        allowed += f"{tag}-src 'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'; "
    return html, (
        f"default-src 'none'; {allowed}connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
