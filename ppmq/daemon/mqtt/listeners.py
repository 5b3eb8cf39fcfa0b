"""Opens the Mqtt listeners, and disconnects all MQTT clients when the daemon stops."""

import asyncio
from functools import partial

from ppmq.config.listeners import MqttSettings
from ppmq.daemon.engine_loop import EngineLoop
from ppmq.daemon.mqtt.connection import MqttConnection
from ppmq.daemon.net.base_connection import Connections
from ppmq.daemon.net.layer import Receiver
from ppmq.daemon.net.listeners import open_listener
from ppmq.daemon.server import Daemon
from ppmq.mqtt.codec.reasons import Reason

_DEFAULTS = MqttSettings(":1883")


async def listen(daemon: Daemon) -> list[asyncio.AbstractServer]:
    shared = daemon.connections
    servers: list[asyncio.AbstractServer] = [
        await open_listener(
            "Mqtt",
            listener,
            shared.authenticator,
            shared.connection_limits,
            partial(_accept, daemon, listener),
        )
        for listener in daemon.engine_loop.settings.mqtt
    ]
    return [*servers, _ShutdownNotifier(daemon.engine_loop)]


def over_websocket(shared: Connections) -> MqttSettings:
    """Return the settings for MQTT over WebSocket: those of the first Mqtt listener, or else the defaults."""
    return next(iter(shared.engine_loop.settings.mqtt), _DEFAULTS)


def _accept(daemon: Daemon, listener: MqttSettings) -> Receiver:
    current = daemon.connections.authenticator.current(listener)
    return daemon.receive("mqtt", partial(MqttConnection, daemon.connections, current), current)


class _ShutdownNotifier(asyncio.Server):
    """Disconnects all MQTT clients when it is closed.

    It listens on nothing, but is closed with the servers.
    """

    def __init__(self, engine_loop: EngineLoop) -> None:
        self._engine_loop = engine_loop

    def close(self) -> None:
        for source in list(self._engine_loop.sources):
            if isinstance(source, MqttConnection):
                source.disconnect(Reason.SERVER_SHUTTING_DOWN, "the daemon stops")
