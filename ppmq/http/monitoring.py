"""Serves the paths that need Monitor: the status page, the figures that it polls, and /metrics."""

import asyncio
import hashlib
from base64 import b64encode
from collections.abc import Callable
from importlib.resources import files

from aiohttp import web

from ppmq.daemon.server import Daemon
from ppmq.http import metrics
from ppmq.http.guard import Guard
from ppmq.protocol.errors import Refused
from ppmq.protocol.frames import Frame

_OTHER_TOPICS = 1000  # Topics without a subscriber are added to a reply until it has this many.
_HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def routes(daemon: Daemon, guard: Guard) -> list[web.RouteDef]:
    html, policy = _page()

    async def page(request: web.Request) -> web.Response:
        await guard.monitor(request)
        headers = _HEADERS | {"Content-Security-Policy": policy, "Referrer-Policy": "no-referrer"}
        return web.Response(text=html, content_type="text/html", headers=headers)

    stats_reply = _Report(daemon, guard, "application/json", with_reasons=True)
    samples = _Report(daemon, guard, metrics.CONTENT_TYPE, render=metrics.render)
    return [web.get("/", page), web.get("/stats", stats_reply.serve), web.get("/metrics", samples.serve)]


class _Report:
    """Serves STATS in one format.

    Requests that overlap share one STATS, so many cost the engine no more than one.
    """

    def __init__(
        self,
        daemon: Daemon,
        guard: Guard,
        content_type: str,
        with_reasons: bool = False,
        render: Callable[[bytes], bytes] | None = None,
    ) -> None:
        self._daemon, self._guard, self._render = daemon, guard, render
        self._headers = _HEADERS | {"Content-Type": content_type}
        self._frame = Frame(command="STATS", overview=True, limit=_OTHER_TOPICS, dead=with_reasons)
        self._making: asyncio.Task[bytes | Refused] | None = None

    async def serve(self, request: web.Request) -> web.Response:
        await self._guard.monitor(request)
        if self._making is None or self._making.done():
            self._making = asyncio.create_task(self._make())
        body = await asyncio.shield(self._making)
        if isinstance(body, Refused):
            raise web.HTTPServiceUnavailable(text=f"{body.message}\n")
        return web.Response(body=body, headers=self._headers)

    async def _make(self) -> bytes | Refused:
        try:
            stats = await self._daemon.stats_reply(self._frame, own=self._render is not None)
        except Refused as refusal:
            return refusal
        return await asyncio.to_thread(self._render, stats) if self._render else stats


def _page() -> tuple[str, str]:
    """Return the status page, and a Content-Security-Policy that allows only its own script and style."""
    folder = files("ppmq.http") / "page"
    html, allowed = (folder / "index.html").read_text("utf-8"), ""
    for tag, name in (("style", "status.css"), ("script", "status.js")):
        text = (folder / name).read_text("utf-8")
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        allowed += f"{tag}-src 'sha256-{b64encode(hashlib.sha256(text.encode()).digest()).decode()}'; "
    return html, (
        f"default-src 'none'; {allowed}connect-src 'self'; img-src data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
