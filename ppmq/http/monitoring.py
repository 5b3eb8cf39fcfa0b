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

    redacted = _Report(daemon, "application/json", with_reasons=True)
    with_errors = _Report(daemon, "application/json", with_reasons=True, redact=False)
    samples = _Report(daemon, metrics.CONTENT_TYPE, render=metrics.render)

    async def stats(request: web.Request) -> web.Response:
        """A pipeline's error may quote a payload, so it goes only to one who may read what all of them do."""
        access = await guard.monitor(request)
        topics = [topic for pipeline in daemon.engine_loop.settings.pipelines for topic in pipeline.sources]
        return await (with_errors if topics and all(map(access.reads_all, topics)) else redacted).serve()

    async def scrape(request: web.Request) -> web.Response:
        await guard.monitor(request)
        return await samples.serve()

    return [web.get("/", page), web.get("/stats", stats), web.get("/metrics", scrape)]


class _Report:
    """Serves STATS in one format.

    Requests that overlap share one STATS, so many cost the engine no more than one.
    """

    def __init__(
        self,
        daemon: Daemon,
        content_type: str,
        with_reasons: bool = False,
        redact: bool = True,
        render: Callable[[bytes], bytes] | None = None,
    ) -> None:
        self._daemon, self._render = daemon, render
        self._headers = _HEADERS | {"Content-Type": content_type}
        self._frame = Frame(
            command="STATS", overview=True, limit=_OTHER_TOPICS, dead=with_reasons, redact=redact
        )
        self._making: asyncio.Task[bytes | Refused] | None = None

    async def serve(self) -> web.Response:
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
