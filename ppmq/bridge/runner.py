"""Keeps a bridge connected to both brokers, and tells the daemon how it fares. Each bridge has a thread."""

import logging
import threading
import time
from contextlib import closing
from typing import Any

from paho.mqtt.reasoncodes import ReasonCode
from paho.mqtt.subscribeoptions import SubscribeOptions

from ppmq.bridge.forwarder import Forwarder
from ppmq.bridge.peer import LinkDown, Peer, broker_peer, daemon_peer, dial_broker, dial_daemon, exchange
from ppmq.client.endpoint import Endpoint
from ppmq.client.sync.client import Client, connect
from ppmq.config.bridges import BridgeSettings, BrokerUrl
from ppmq.config.settings import Settings
from ppmq.protocol.errors import Error, quoted

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.25, 10.0
_REQUEST_S = 5.0
_REPORT_S = 1.0  # While it is up, its reports are at least this far apart.
STOP_S = 2.0  # At a stop, messages that are on their way get this long, so that they are not sent twice.

log = logging.getLogger("ppmq")


class Bridge:
    def __init__(
        self, settings: Settings, bridge: BridgeSettings, url: BrokerUrl, stop: threading.Event
    ) -> None:
        self._settings, self._bridge, self._url, self._stop = settings, bridge, url, stop
        self._label = f"bridge {quoted(bridge.name)}"
        self._refused = 0
        self._refused_filters: str | None = None

    def run(self) -> None:
        """Return once `stop` is set. Whatever fails is tried again, since any side may be mended later."""
        error, pause_s = None, 0.0
        with connect(Endpoint(self._settings.server_socket), timeout=_REQUEST_S) as mq:
            while not self._stop.is_set():
                resume_s = time.monotonic() + pause_s
                try:
                    epoch = self._report(mq, error, self._refused)
                    if not self._stop.wait(pause_s):
                        self._link(mq, epoch)
                except Error as failure:
                    if str(failure) != error or time.monotonic() > resume_s + _LONGEST_PAUSE_S + _REQUEST_S:
                        log.warning("%s is down: %s", self._label, failure)
                    error = str(failure)
                    self._stop.wait(resume_s - time.monotonic())
                was_steady = time.monotonic() > resume_s + _LONGEST_PAUSE_S
                pause_s = max(_FIRST_PAUSE_S, 0 if was_steady else min(2 * pause_s, _LONGEST_PAUSE_S))

    def _report(self, mq: Client, error: str | None, refused: int) -> str:
        """Return the epoch of the daemon's sessions. It is refused while another process runs the bridge."""
        info = {"error": error and error[:500], "refused": refused}
        return str(mq.request("BRIDGE", client=self._bridge.name, info=info)["epoch"])

    def _link(self, mq: Client, epoch: str) -> None:
        """The daemon is dialled second, so that it holds the messages for as long as the other is away."""
        bridge, url, settings = self._bridge, self._url, self._settings
        far, near = (
            broker_peer(bridge, url, bridge.client_id or f"ppmq{epoch}{bridge.name}"),
            daemon_peer(bridge),
        )
        outward = Forwarder(near, far, epoch, None, self._label)
        inward = Forwarder(far, near, epoch, bridge.inward, self._label)
        with closing(far), closing(near):
            dial_broker(far, bridge, url, settings.limits.frame_bytes)
            dial_daemon(near, settings.server_socket, far)
            self._subscribe(far)
            log.info("%s is connected to %r", self._label, url)
            try:
                self._forward(mq, near, far, outward, inward)
            finally:
                self._refused += outward.refused + inward.refused

    def _forward(self, mq: Client, near: Peer, far: Peer, outward: Forwarder, inward: Forwarder) -> None:
        reported, report_s = None, 0.0
        while not self._stop.is_set():
            error = outward.held_back or inward.held_back or self._refused_filters
            state = error, self._refused + outward.refused + inward.refused
            if state != reported and time.monotonic() >= report_s:
                if error:
                    log.warning("%s: %s", self._label, error)
                self._report(mq, *state)
                reported, report_s = state, time.monotonic() + _REPORT_S
            outward.retry()
            inward.retry()
            # A side is not read while the other has yet to take what it was given.
            exchange([near, far], [a for a, b in ((near, far), (far, near)) if not b.client.want_write()])
        near.on_message = far.on_message = lambda _: None
        deadline_s = time.monotonic() + STOP_S
        while not (outward.is_idle() and inward.is_idle()) and time.monotonic() < deadline_s:
            exchange([near, far], [near, far])

    def _subscribe(self, far: Peer) -> None:
        """Retained values come only for a new subscription, so a reconnect does not repeat them."""
        filters, self._refused_filters = self._bridge.inward, None

        def answered(_: Any, __: Any, ___: int, reasons: list[ReasonCode], ____: Any) -> None:
            refused = [f"{quoted(f)} ({r})" for f, r in zip(filters, reasons, strict=False) if r.is_failure]
            self._refused_filters = f"{far.name} refuses In {', '.join(refused)}" if refused else None

        options = SubscribeOptions(1, noLocal=True, retainAsPublished=True, retainHandling=1)
        far.client.on_subscribe = answered
        if filters and far.client.subscribe([(f, options if far.is_v5 else 1) for f in filters])[0]:  # type: ignore[arg-type]
            raise LinkDown(f"lost {far.name}")
