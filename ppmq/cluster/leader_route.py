"""Tracks where this node's clients go: to its own engine, to another node's, or for the moment nowhere."""

import asyncio
import ssl
from collections.abc import Callable

from msgspec import structs

from ppmq.cluster.election import Member
from ppmq.cluster.handshake import Answer, LinkFailed, Preamble
from ppmq.cluster.leader_link import LeaderLink, tls_context
from ppmq.config.cluster import ClusterSettings
from ppmq.daemon.engine_loop import EngineLoop
from ppmq.daemon.logs import log

_PROBE_S, _QUICK_PROBE_S = 1.0, 0.1
_TIMEOUT_LEASES = 3


class LeaderRoute:
    def __init__(
        self, cluster: ClusterSettings, secret: bytes, engine_loop: EngineLoop, moved: Callable[[], None]
    ) -> None:
        """`moved` is called whenever the route changes. A bad certificate raises ConfigError."""
        self._cluster, self._secret, self._engine_loop, self._moved = cluster, secret, engine_loop, moved
        self.context: ssl.SSLContext | None = tls_context(engine_loop.settings)
        self.timeout_s: float = _TIMEOUT_LEASES * cluster.lease_s  # This is longer than a takeover takes.
        self.confirmed = 0  # This is the highest count of commits that a leader has told us of.
        self._local = False
        self._leader: Member | None = None
        self._unavailable_reason: str | None = None
        self._probing: asyncio.Task[None] | None = None

    def is_local(self) -> bool:
        return self._local

    def unavailable_reason(self) -> str | None:
        return self._unavailable_reason if self._leader else self._engine_loop.unavailable_reason

    def point(self, leader: Member | None, local: bool) -> None:
        """Send clients to another node (`leader`), to this one (`local`), or to neither."""
        if (leader, local) == (self._leader, self._local):
            return
        self._leader, self._local = leader, local
        if self._probing:
            self._probing.cancel()
        if leader:
            log.info("following %s at %s", leader.name, leader.address)
            self._unavailable_reason = f"the leader, {leader.name}, has not answered yet"
            self._probing = asyncio.create_task(self._probe())
        self._moved()

    async def dial(self, link: LeaderLink, preamble: Preamble) -> Answer:
        """Open the link to the current leader, or raise LinkFailed."""
        if (leader := self._leader) is None:
            raise LinkFailed(self._engine_loop.unavailable_reason or "the lead has just moved")
        try:
            async with asyncio.timeout(self._cluster.lease_s):
                meant = structs.replace(preamble, leader=leader.name, dialled=leader.address)
                return await link.open(leader.address, self.context, self._secret, meant)
        except TimeoutError:
            cause = f"no answer within {self._cluster.lease_s}s"
        except LinkFailed as failure:
            cause = str(failure)
        raise LinkFailed(f"the leader, {leader.name} at {leader.address}: {cause}")

    async def ask(self, question: Preamble, request: bytes = b"") -> bytes:
        """Return the leader's reply to a question, or to a request that follows it. Or raise LinkFailed."""
        own = LeaderLink(self._engine_loop.settings.limits)
        try:
            answer = await self.dial(own, question)
            self.confirmed = max(self.confirmed, answer.confirmed)
            async with asyncio.timeout(self.timeout_s):
                return await own.exchange(request) if request else answer.reply
        except TimeoutError:
            raise LinkFailed(f"the leader gave no answer within {self.timeout_s}s") from None
        finally:
            own.abort()

    async def _probe(self) -> None:
        """Keep asking the leader how it is, for /healthz.

        If etcd can reach it and we cannot, this also closes the clients that we relay to it.
        """
        loop = asyncio.get_running_loop()
        heard_s, pause_s, logged = loop.time(), _QUICK_PROBE_S, None
        while True:
            try:
                said = await self.ask(Preamble(self._cluster.node, "", "health"))
                heard_s, self._unavailable_reason = loop.time(), said.decode() or None
            except LinkFailed as failure:
                self._unavailable_reason = str(failure)
                if pause_s == _PROBE_S and logged != self._unavailable_reason:
                    log.warning("%s", logged := self._unavailable_reason)
            if loop.time() - heard_s > self.timeout_s:
                heard_s = loop.time()
                self._moved()
            await asyncio.sleep(pause_s)
            pause_s = min(1.5 * pause_s, _PROBE_S) if self._unavailable_reason else _PROBE_S
