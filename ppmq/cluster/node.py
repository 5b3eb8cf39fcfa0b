"""Runs a daemon in a cluster. It opens the store and runs the engine only for as long as it leads."""

import asyncio
import signal
import socket
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import json, structs

from ppmq.cluster.election import Election, Member, View
from ppmq.cluster.forwarding import ForwardedRequest, forward
from ppmq.cluster.handshake import Answer, Preamble
from ppmq.cluster.leader_link import tls_context
from ppmq.cluster.leader_route import LeaderRoute
from ppmq.cluster.link_listener import LinkSniffer, RelayedConnection
from ppmq.cluster.relay import Relay, Relays
from ppmq.config.errors import ConfigError
from ppmq.config.listeners import MqttSettings
from ppmq.config.settings import Settings
from ppmq.daemon import reloads
from ppmq.daemon.auth.authenticator import Authenticator
from ppmq.daemon.internal_request import Caller
from ppmq.daemon.logs import log
from ppmq.daemon.mqtt.connection import MqttConnection
from ppmq.daemon.native.connection import NativeConnection
from ppmq.daemon.net.layer import Receiver
from ppmq.daemon.server import Daemon, ListenerKind
from ppmq.http.site import websocket
from ppmq.protocol.frames import Frame
from ppmq.storage.interface import Store, StoreFailed, StoreTaken
from ppmq.storage.opening import database_of, open_store
from ppmq.storage.remote.store import RemoteStore

_TICK_S = 0.5
_FLUSH_S = 1.0


class Node(Daemon):
    def __init__(
        self, store: Store | None, settings: Settings, authenticator: Authenticator, config: Path | None
    ) -> None:
        super().__init__(store, settings, authenticator, config)
        assert settings.cluster
        self._cluster = settings.cluster
        try:
            self.secret = self._cluster.secret_bytes()
        except ValueError as error:
            raise ConfigError(f"Cluster: {error}") from None
        database_of(settings)  # A missing driver or password must not wait for a takeover to show.
        self._election = Election(self._cluster, self._on_view, self._fail)
        self._route: LeaderRoute = LeaderRoute(
            self._cluster, self.secret, self.engine_loop, lambda: self._relays.reroute()
        )
        self._relays = Relays(self._route, self.connections)
        self._relayed: dict[RelayedConnection, None] = {}
        self._view = View()
        self._term: Member | None = None  # This is our membership, for as long as it makes us the leader.
        self._resigned: Member | None = None
        self._elected = asyncio.Event()
        self._on_view(self._view)
        self._loop.add_signal_handler(signal.SIGHUP, self._on_hangup)

    async def run(
        self, listeners: list[socket.socket], network_servers: list[asyncio.AbstractServer]
    ) -> None:
        self._election.start()
        leading = asyncio.create_task(self._lead())
        try:
            await super().run(listeners, network_servers)
            deadline_s = self._loop.time() + _FLUSH_S
            while self._relays.held_bytes and self._loop.time() < deadline_s:
                await asyncio.sleep(0.01)
        finally:
            leading.cancel()

    def close(self) -> None:
        """The last commit comes first, and then the lease goes, so that the next node takes over at once."""
        try:
            super().close()
        finally:
            self._close_store()
            self._election.leave()
            for relay in list(self._relays.open):
                relay.close()

    # The listeners call these.

    def receive(
        self, kind: ListenerKind, local: Callable[[], Receiver], mqtt: MqttSettings | None = None
    ) -> Receiver:
        def client() -> Receiver:
            if self._route.is_local():
                return local()
            listener = mqtt and structs.replace(mqtt, tls=None)
            return Relay(self._relays, Preamble(self._cluster.node, "", kind, mqtt=listener), local)

        if kind != "tcp":
            return client()
        return LinkSniffer(self, client, self.engine_loop.settings.limits.frame_time_ns / 2e9)

    def unavailable_reason(self) -> str | None:
        return self._route.unavailable_reason()

    async def ask(self, frame: Frame, caller: Caller, frame_bytes: int = 0) -> bytes:
        if self._store:
            return await super().ask(frame, caller, frame_bytes)
        return await forward(self._route, self._cluster.node, frame, caller, frame_bytes)

    async def own_stats(self, stats: Frame) -> bytes:
        if self.engine_loop.engine:
            return await super().own_stats(stats)
        return json.encode({"cluster": self._report()})

    def accept_link(self, preamble: Preamble) -> RelayedConnection | Answer:
        shared, mqtt = self.connections, preamble.mqtt
        if (preamble.leader, preamble.dialled) != (self._cluster.node, self._cluster.advertise):
            return Answer(f"that leads to {self._cluster.node}, which advertises {self._cluster.advertise}")
        if self._store is None or self._stop.is_set():
            return Answer(self.engine_loop.unavailable_reason or "it is stopping")
        match preamble.kind:
            case "health":
                return Answer(
                    reply=(self.engine_loop.unavailable_reason or "").encode(),
                    confirmed=self._count_commits(),
                )
            case "request":
                protocol: Receiver = ForwardedRequest(self)
            case "/ws" | "/mqtt":
                protocol = websocket(shared, mqtt)
            case "unix":
                protocol = self.unix_protocol()
            case _:
                protocol = MqttConnection(shared, mqtt) if mqtt else NativeConnection(shared)
        return RelayedConnection(protocol, preamble, self._relayed)

    # The engine calls these, as its host.

    def nodes(self) -> list[str]:
        return list(dict.fromkeys([self._cluster.node, *(member.name for member in self._view.members)]))

    def stats(self) -> dict[str, object]:
        return super().stats() | {"cluster": self._report()}

    def _report(self) -> dict[str, object]:
        relayed, leader = Counter(link.node for link in self._relayed), self._view.leader()
        return {
            "node": self._cluster.node,
            "leads": self._term is not None,
            "serves": self.unavailable_reason() is None,
            "relaying": len(self._relays.open),
            "etcd_trouble": self._view.etcd_error,
            "nodes": [
                {"name": m.name, "address": m.address, "leads": m is leader, "relayed": relayed[m.name]}
                for m in self._view.members
            ],
        }

    def _apply(self, settings: Settings) -> None:
        super()._apply(settings)
        try:
            self._route.context = tls_context(settings)
        except ConfigError as error:
            log.error("links keep their old certificates: %s", error)

    def _on_hangup(self) -> None:
        if self.engine_loop.engine:
            reloads.on_hangup(self.engine_loop)
            return
        try:
            self._prepare_reload(self._config_reader.read()).apply()
        except ConfigError as error:
            log.error("the config was not reloaded: %s", error)

    # The rest switches between leading and following.

    def _on_view(self, view: View) -> None:
        if self._stop.is_set():
            return
        earlier, self._view, leader = self._view, view, view.leader()
        if self._term and self._term != leader:
            self._stop_leading("its lease ran out")
        # This frees at once what the clients of a lost node held, which would otherwise wait for TCP to give
        # up.
        gone = {member.name for member in earlier.members} - {member.name for member in view.members}
        for link in [link for link in self._relayed if link.node in gone]:
            link.abort()
        if self._term:
            return
        if leader and leader.ours and leader != self._resigned:
            self._term, self.engine_loop.unavailable_reason = leader, f"{leader.name} is taking over"
            self._elected.set()
        else:
            self.engine_loop.unavailable_reason = view.etcd_error or f"{self._cluster.node} does not lead"
        is_us = leader and (leader.name, leader.address) == (self._cluster.node, self._cluster.advertise)
        self._route.point(None if is_us else leader, local=False)

    async def _lead(self) -> None:
        """Take over when elected, and make way for another node if the store stays out of our reach."""
        healthy_s = self._loop.time()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_TICK_S):
                    await self._elected.wait()
                healthy_s = self._loop.time()
            self._elected.clear()
            self._count_commits()
            if not self._term:
                # Some may have been in the middle of connecting when we stopped leading.
                self._close_native_clients()
            try:
                if self._term and self._store is None:
                    await self._take_over(self._term)
            except StoreFailed as failure:
                log.error("cannot take over: %s", failure)
                self.engine_loop.unavailable_reason = str(failure)
            except Exception as error:
                self._fail(error)
            if self.engine_loop.engine or not self._term or len(self._view.members) < 2:
                healthy_s = self._loop.time()
            elif self._loop.time() - healthy_s > 2 * self._cluster.lease_s:
                healthy_s = self._loop.time()
                if self._view.etcd_error:
                    # We may be cut off from etcd, and may have been replaced long ago.
                    self._close_native_clients()
                else:
                    self._resign(self.engine_loop.unavailable_reason or "")

    async def _take_over(self, term: Member) -> None:
        confirmed = max(self._election.confirmed, self._route.confirmed, self._view.confirmed)
        store = await asyncio.to_thread(partial(open_store, self.engine_loop.settings, True, confirmed))
        try:
            if self._term == term and not self._stop.is_set():
                # A reload may have changed the limit while the store was being opened.
                store.set_limits(self.engine_loop.settings.max_disk_bytes, None)
                self.engine_loop.attach_store(store)
                self._store = store
                log.info("%s leads", term.name)
                self._route.point(None, local=True)
        finally:
            if self._store is not store:
                store.close()

    def _resign(self, cause: str) -> None:
        if term := self._term:
            self._resigned = term
            self._stop_leading(cause)
            self._election.resign(term)

    def _stop_leading(self, cause: str) -> None:
        log.warning("%s no longer leads: %s", self._cluster.node, cause)
        self._term = None
        self.engine_loop.detach_store(f"{self._cluster.node} no longer leads: {cause}")
        self._close_store()
        self._route.point(None, local=False)
        for name in list(self._pushed):
            self.hang_up(name)
        self._close_native_clients()

    def _close_native_clients(self) -> None:
        """Close the native connections. The MQTT ones closed themselves when the engine stopped."""
        for source in list(self.engine_loop.sources):
            if isinstance(source, NativeConnection):
                # This runs after the turn that answers the connection's frames.
                self._loop.call_soon(
                    source.close_not_leader, self.engine_loop.unavailable_reason or "it has no engine"
                )

    def _count_commits(self) -> int:
        """Update and return the count of commits, by which the next leader can tell if any were lost."""
        if isinstance(self._store, RemoteStore):
            self._election.confirmed = self._store.confirmed()
        return self._election.confirmed

    def _close_store(self) -> None:
        self._count_commits()
        store, self._store = self._store, None
        if store:
            store.close()

    def _fail(self, error: Exception) -> None:
        if isinstance(error, StoreTaken):
            self._resign(str(error))
        else:
            super()._fail(error)
