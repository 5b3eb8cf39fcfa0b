"""Tells a bridge, which speaks MQTT on the Unix socket, from the clients that speak frames there."""

import asyncio
from typing import cast

from ppmq.config.listeners import MqttSettings
from ppmq.daemon.listening_clock import ClientDeadline
from ppmq.daemon.mqtt.connection import MqttConnection
from ppmq.daemon.native.connection import NativeConnection
from ppmq.daemon.net.base_connection import Connections
from ppmq.daemon.net.layer import Data, Layer, Receiver
from ppmq.mqtt.codec import wire

_SILENCE_S = 0.5  # A bridge speaks at once, so whoever is silent for this long is taken for another client.
_BRIDGES = MqttSettings(":1883", receive_maximum=0xFFFF)
_READ = memoryview(bytearray(4096))


class BridgeSniffer(asyncio.BufferedProtocol):
    """Waits for a connection's first byte, and then hands it over. No frame begins as a CONNECT does."""

    def __init__(self, shared: Connections) -> None:
        self._shared = shared

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._timer = ClientDeadline(
            self._shared.engine_loop.clock, _SILENCE_S, lambda: self._hand_over(False)
        )

    def get_buffer(self, sizehint: int) -> memoryview:
        return _READ

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(_READ[:nbytes])

    def data_received(self, data: Data) -> None:
        self._hand_over(data[0] == wire.CONNECT).data_received(data)

    def eof_received(self) -> bool:
        return self._hand_over(False).eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()

    def _hand_over(self, is_bridge: bool) -> Receiver:
        self._timer.cancel()
        shared, transport = self._shared, self._transport
        successor: Receiver = MqttConnection(shared, _BRIDGES) if is_bridge else NativeConnection(shared)
        if isinstance(transport, Layer):
            transport.above = successor
        else:
            transport.set_protocol(cast(asyncio.BaseProtocol, successor))
        successor.connection_made(transport)
        return successor
