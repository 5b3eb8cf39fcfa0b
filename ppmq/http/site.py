"""Opens the Http listeners, and routes each path to its handler."""

import asyncio
import logging
from functools import partial

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from ppmq.config.listeners import HttpSettings, MqttSettings
from ppmq.daemon.logs import log
from ppmq.daemon.mqtt import listeners as mqtt_listeners
from ppmq.daemon.mqtt.connection import MqttConnection
from ppmq.daemon.native.connection import NativeConnection
from ppmq.daemon.net.base_connection import Connections
from ppmq.daemon.net.listeners import open_listener
from ppmq.daemon.server import Daemon
from ppmq.http import monitoring, publishing
from ppmq.http.connection import HttpConnection, upgrade
from ppmq.http.guard import Guard
from ppmq.http.health import HealthThread, health
from ppmq.http.large_responses import within_budget
from ppmq.http.websocket import WebSocket
from ppmq.protocol.errors import quoted

DAEMON = web.AppKey("daemon", Daemon)
GUARD = web.AppKey("guard", Guard)


async def listen(daemon: Daemon) -> list[asyncio.AbstractServer]:
    # A malformed request gets its 400, but no traceback in the log, which would quote its credentials.
    logging.getLogger("aiohttp.server").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )
    return [await _listen_on(listener, daemon) for listener in daemon.engine_loop.settings.http]


async def _listen_on(listener: HttpSettings, daemon: Daemon) -> asyncio.AbstractServer:
    shared = daemon.connections
    app = web.Application(middlewares=[_keep_only_publishers, _websockets, within_budget(daemon.budget)])
    app[DAEMON], app[GUARD] = daemon, Guard(listener, shared.authenticator)
    app.add_routes([web.get("/healthz", _health), web.get("/ws", _frames, allow_head=False)])
    app.add_routes([web.get("/mqtt", _mqtt, allow_head=False)])
    app.add_routes(monitoring.routes(daemon, app[GUARD]))
    app.add_routes(publishing.routes(daemon, app[GUARD]))
    # The socket's own layer lingers after a refusal, without parsing the rest of the body.
    runner = web.AppRunner(
        app, access_log=None, auto_decompress=False, handler_cancellation=True, lingering_time=0
    )
    await runner.setup()
    handler = runner.server
    assert handler

    def protocol() -> HttpConnection:
        return HttpConnection(handler())

    acceptor = await open_listener("Http", listener, shared.authenticator, shared.connection_limits, protocol)
    return HealthThread(daemon, acceptor, partial(shared.authenticator.tls_context, listener), protocol)


@web.middleware
async def _keep_only_publishers(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Close after any response but that to a whole publish, which alone renews the connection's deadline."""
    try:
        response = await handler(request)
    except web.HTTPException as error:
        error.force_close()
        raise
    is_publish = request.method == "POST" and request.path.startswith("/topics/")
    if not (is_publish and request.content.at_eof()):
        response.force_close()
    return response


@web.middleware
async def _websockets(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Serve MQTT at any path to a client that asks for its subprotocol, and log a refused WebSocket."""
    if request.method != "GET" or request.headers.get(hdrs.UPGRADE, "").lower() != "websocket":
        return await handler(request)
    protocols = ",".join(request.headers.getall(hdrs.SEC_WEBSOCKET_PROTOCOL, ())).split(",")
    try:
        if "mqtt" in map(str.strip, protocols):
            return await _mqtt(request)
        if request.path not in ("/ws", "/mqtt"):
            raise web.HTTPNotFound(text="connect to /ws for frames, or ask for the subprotocol mqtt\n")
        return await handler(request)
    except web.HTTPClientError as error:
        cause = (error.text or "").strip()
        log.warning(
            "refused a WebSocket from %s at %s: %r", request.remote, quoted(request.path), cause[:200]
        )
        raise


async def _health(request: web.Request) -> web.Response:
    status, text = health(request.app[DAEMON])
    return web.Response(status=status, text=text)


async def _frames(request: web.Request) -> web.WebSocketResponse:
    """Upgrade to a WebSocket for frames.

    Only AUTH logs in here, because a browser would add the Basic credentials that it remembers to the request
    of any page.
    """
    request.app[GUARD].check_origin(request)
    daemon, response = request.app[DAEMON], web.WebSocketResponse(compress=False)
    local = partial(websocket, daemon.connections, None)
    return await upgrade(request, response, lambda: daemon.receive("/ws", local))


async def _mqtt(request: web.Request) -> web.WebSocketResponse:
    request.app[GUARD].check_origin(request)
    daemon, response = request.app[DAEMON], web.WebSocketResponse(compress=False, protocols=["mqtt"])
    listener = mqtt_listeners.over_websocket(daemon.connections)
    local = partial(websocket, daemon.connections, listener)
    return await upgrade(request, response, lambda: daemon.receive("/mqtt", local, listener))


def websocket(shared: Connections, mqtt: MqttSettings | None) -> WebSocket:
    """Return the protocol that follows the handshake: MQTT with these settings, or else frames."""
    timeout_s = 2 * shared.engine_loop.settings.limits.frame_time_ns / 1e9
    if mqtt:
        return WebSocket(MqttConnection(shared, mqtt), timeout_s, binary=True)
    return WebSocket(NativeConnection(shared), timeout_s)
