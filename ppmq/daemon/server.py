"""Runs the daemon: it opens the store, listens, does housekeeping once a second, and stops on a signal."""

import asyncio
import gc
import resource
import signal
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Literal, cast

import uvloop
from msgspec import json

from ppmq.config.listeners import MqttSettings
from ppmq.config.loading import Loaded
from ppmq.config.settings import Settings, SubscriberSettings
from ppmq.daemon import memory, reloads, systemd
from ppmq.daemon.auth.authenticator import Authenticator
from ppmq.daemon.engine_loop import EngineLoop
from ppmq.daemon.internal_request import Caller, InternalRequest
from ppmq.daemon.logs import log, repeats
from ppmq.daemon.native.connection import NativeConnection
from ppmq.daemon.net import descriptors, unix_socket
from ppmq.daemon.net.acceptor import Acceptor
from ppmq.daemon.net.base_connection import Connections
from ppmq.daemon.net.buffer_budget import BufferBudget
from ppmq.daemon.net.layer import Receiver
from ppmq.daemon.net.listeners import open_listener
from ppmq.daemon.push.subscriber import PushSubscriber
from ppmq.daemon.watchdog import WatchdogThread
from ppmq.engine.core.host import ConfigReload
from ppmq.protocol.errors import Error
from ppmq.protocol.frames import Frame
from ppmq.storage.interface import Store
from ppmq.storage.opening import data_location, open_store

_FLUSH_S = 2.0  # At a stop, frames that have already arrived get this long to be handled.
_TICK_S = 0.95  # The budget's ticks are at least this far apart, in time for which we have listened.
_GC_ALLOCATIONS = 20_000  # The collector may run rarely, since frames make many objects and few cycles.

# Such a function opens the listeners of an optional protocol, which is imported only when configured.
ListenerOpener = Callable[["Daemon"], Awaitable[list[asyncio.AbstractServer]]]

# This says how a client connected. The last two are WebSockets whose handshake is done.
ListenerKind = Literal["unix", "tcp", "mqtt", "/ws", "/mqtt"]


def serve(
    settings: Settings,
    openers: Sequence[ListenerOpener],
    config: Path | None = None,
    node: "type[Daemon] | None" = None,
) -> None:
    """Run until SIGTERM or SIGINT. Raise ppmq.Error if the daemon cannot start or go on.

    The `node` of a cluster opens the store itself, when it is elected.
    """
    memory.set_up()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # A SIGHUP is ignored until there is something to reload.
    with ExitStack() as held:
        held.callback(repeats.sum_up, stopping=True)
        authenticator = Authenticator(settings)
        listeners = [held.enter_context(listener) for listener in systemd.inherited_sockets()]
        if any(listener.family != socket.AF_UNIX for listener in listeners):
            raise Error("systemd passed a network socket; only the Unix socket can be activated")
        # The store comes first: a client that can connect may count on being served.
        store = None if node else held.enter_context(closing(open_store(settings)))
        uvloop.run(_run(lambda: (node or Daemon)(store, settings, authenticator, config), listeners, openers))


async def _run(
    make: Callable[[], "Daemon"], inherited: list[socket.socket], openers: Sequence[ListenerOpener]
) -> None:
    daemon = make()
    settings = daemon.engine_loop.settings
    with closing(daemon.connections.authenticator), closing(daemon), ExitStack() as held:
        if watchdog_s := systemd.watchdog_interval_s():
            held.enter_context(closing(WatchdogThread(daemon.engine_loop, watchdog_s))).start()
        # The network listeners come first, so that once the socket file is there, every listener is.
        servers = [server for opener in (_listen_on_tcp, *openers) for server in await opener(daemon)]
        listeners = inherited or [
            held.enter_context(
                unix_socket.listening(settings.server_socket, settings.socket_mode, settings.socket_group)
            )
        ]
        await daemon.run(listeners, servers)


async def _listen_on_tcp(daemon: "Daemon") -> list[asyncio.AbstractServer]:
    shared = daemon.connections
    accept = partial(daemon.receive, "tcp", lambda: NativeConnection(shared))
    return [
        await open_listener("Tcp", listener, shared.authenticator, shared.connection_limits, accept)
        for listener in daemon.engine_loop.settings.tcp
    ]


class Daemon:
    def __init__(
        self, store: Store | None, settings: Settings, authenticator: Authenticator, config: Path | None
    ) -> None:
        self._store, self._config_reader = store, reloads.ConfigReader(config)
        self._loop = cast(uvloop.Loop, asyncio.get_running_loop())
        self._started_s = self._awake_s = time.monotonic()
        self._stop = asyncio.Event()
        self._failure: Exception | None = None
        self._pushed: dict[str, PushSubscriber] = {}
        self.budget = BufferBudget(settings.limits)
        self.engine_loop = EngineLoop(store, settings, self, self._fail)
        self.connections = Connections(self.engine_loop, self.budget, authenticator)
        self.connections.connection_limits.reserved_descriptors = descriptors.reserved_for(settings)
        for stop_signal in (signal.SIGTERM, signal.SIGINT):
            self._loop.add_signal_handler(stop_signal, self._stop.set)
        self._loop.add_signal_handler(signal.SIGHUP, reloads.on_hangup, self.engine_loop)

    async def run(
        self, listeners: list[socket.socket], network_servers: list[asyncio.AbstractServer]
    ) -> None:
        settings = self.engine_loop.settings
        limits = self.connections.connection_limits

        def accept() -> NativeConnection:
            return cast(NativeConnection, self.receive("unix", self.unix_protocol))

        # The acceptor gets copies, so that closing it leaves the socket and its file to their owner.
        copies = [listener.dup() for listener in listeners]
        servers = [*network_servers, Acceptor(copies, accept, limits, speaks_frames=True)]
        if (most := descriptors.ceiling(limits.reserved_descriptors)) < settings.limits.connections:
            log.warning("the limit on open files allows under %d connections; raise ulimit -n", most)
        gc.freeze()
        gc.set_threshold(_GC_ALLOCATIONS)
        log.info("serving on %s, with data in %s", settings.server_socket, data_location(settings))
        systemd.notify("READY=1")
        housekeeping = asyncio.create_task(self._housekeeping())
        await self._stop.wait()
        systemd.notify("STOPPING=1")
        await self._drain()
        for server in servers:
            server.close()
        await self._drain()
        housekeeping.cancel()
        if self._failure:
            raise self._failure

    def close(self) -> None:
        try:
            self.engine_loop.close()
        finally:
            for pushed in self._pushed.values():
                pushed.stop()
            for connection in list(self.connections.open):
                connection.close()

    # The listeners call these. A cluster's node overrides them.

    def receive(
        self, kind: ListenerKind, local: Callable[[], Receiver], mqtt: MqttSettings | None = None
    ) -> Receiver:
        """Return the protocol for a new client. `local` makes the one that talks to our own engine."""
        return local()

    def unix_protocol(self) -> Receiver:
        """Return the protocol for a client of the Unix socket, which may be one of our bridges."""
        if not self.engine_loop.settings.bridges:
            return NativeConnection(self.connections)
        from ppmq.daemon.mqtt.sniffer import BridgeSniffer

        return BridgeSniffer(self.connections)

    def unavailable_reason(self) -> str | None:
        """Return why clients are not served, or None if they are."""
        return self.engine_loop.unavailable_reason

    def still_s(self) -> float:
        """Return for how long the event loop has stood still, give or take a second."""
        return time.monotonic() - self._awake_s

    async def ask(self, frame: Frame, caller: Caller, frame_bytes: int = 0) -> bytes:
        """Return the reply to a frame, as JSON, or raise Refused. A follower asks its leader."""
        return json.encode(await InternalRequest(self.engine_loop, frame, caller, frame_bytes).reply)

    async def own_stats(self, stats: Frame) -> bytes:
        """Return the reply to a STATS as far as this daemon itself knows it, or raise Refused."""
        return await self.ask(stats, Caller())

    # The engine calls these, as its host.

    def dial(self, subscriber: SubscriberSettings) -> None:
        pushed = self._pushed.get(subscriber.name)
        if pushed is None:
            pushed = PushSubscriber(subscriber.name, subscriber.socket or "", self.engine_loop, self.budget)
            self._pushed[subscriber.name] = pushed
        pushed.dial()

    def redial(self, name: str) -> None:
        if name in self._pushed:
            self._pushed[name].redial()

    def hang_up(self, name: str) -> None:
        if name in self._pushed:
            self._pushed.pop(name).stop()

    def has_password(self, user: str) -> bool:
        return self.connections.authenticator.has_password(user)

    def nodes(self) -> list[str]:
        return [socket.gethostname()]

    def begin_reload(self) -> None:
        self._config_reader.begin()

    def poll_reload(self) -> ConfigReload | None:
        loaded = self._config_reader.poll()
        return self._prepare_reload(loaded) if loaded else None

    def _prepare_reload(self, loaded: Loaded) -> ConfigReload:
        return reloads.prepare(loaded, self.engine_loop.settings, self.connections.authenticator, self._apply)

    def stats(self) -> dict[str, object]:
        budget, limits = self.budget, self.engine_loop.settings.limits
        return {
            "uptime": round(time.monotonic() - self._started_s, 3),
            "connections": len(self.connections.open),
            "max_connections": limits.connections,
            "buffers": {
                "bytes": budget.total_bytes(),
                "max_bytes": limits.buffered_bytes,
            },
            "refused": dict(self.connections.refusals),
            "memory_bytes": memory.private_bytes(),
            "pushed": {
                name: {"connected": p.is_connected(), "error": p.error} for name, p in self._pushed.items()
            },
        }

    def _apply(self, settings: Settings) -> None:
        self.engine_loop.settings = settings
        self.connections.connection_limits.limits = settings.limits
        self.connections.connection_limits.reserved_descriptors = descriptors.reserved_for(settings)
        self.budget.set_limits(settings.limits)
        if self._store:
            self._store.set_limits(settings.max_disk_bytes, settings.min_free_bytes)
        self._loop.call_soon(self.engine_loop.retry_waiting)

    def _fail(self, error: Exception) -> None:
        self._failure = error
        self._stop.set()

    async def _housekeeping(self) -> None:
        watchdog_s, clock = systemd.watchdog_interval_s(), self.engine_loop.clock
        ticked_s = clock.now_s()
        while True:
            if watchdog_s:
                systemd.notify("WATCHDOG=1")
            await asyncio.sleep(min(watchdog_s or 1, 1))
            self._awake_s = time.monotonic()
            if clock.now_s() - ticked_s >= _TICK_S:
                ticked_s = clock.now_s()
                self.budget.tick()
            repeats.sum_up()
            self.engine_loop.retry_waiting()  # Another program may have freed the disk.

    async def _drain(self) -> None:
        """Take the frames that have already arrived."""
        deadline_s, engine_loop = self._loop.time() + _FLUSH_S / 2, self.engine_loop
        engine_loop.may_pause = False
        for source in engine_loop.sources:
            if isinstance(source, NativeConnection):
                source.drain_for_shutdown()
        await asyncio.sleep(0.005)
        while (self.budget.holds_input() or not engine_loop.is_idle()) and self._loop.time() < deadline_s:
            await asyncio.sleep(0.005)
