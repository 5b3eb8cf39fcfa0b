"""Sessions on the engine in this process, a turn at a time."""

from ppmq.config.listeners import MqttSettings
from ppmq.config.settings import Settings
from ppmq.config.users import Rights
from ppmq.engine.core.access import ANONYMOUS
from ppmq.engine.engine import Engine
from ppmq.engine.log.batch import MqttOrigin, PublishOptions, make_batch
from ppmq.engine.mqtt_sessions.session import FOREVER_S, SessionEntry, Subscription
from ppmq.protocol.frames import Message
from ppmq.protocol.limits import Limits
from tests.engine.harness import EngineHarness, HandClock

SHARED = "$share/g/a"


class Listener:
    """An outlet that keeps what it is sent, and answers nothing by itself."""

    def __init__(self, window):
        self.window = window
        self.packets = []  # packet id and payload, which is None for a PUBREL
        self._unsent = []

    @property
    def heard(self):
        return [packet_id if payload is None else payload for packet_id, payload in self.packets]

    @property
    def ids(self):
        return [packet_id for packet_id, _ in self.packets]

    def has_room(self):
        return True

    def deliver(self, copies, qos, packet_ids, again):
        self._unsent += zip(packet_ids, (copy.payload for copy in copies), strict=True)
        return []

    def release(self, packet_id):
        self._unsent.append((packet_id, None))

    def flush(self):
        self.packets, self._unsent = self.packets + self._unsent, []


class Broker(EngineHarness):
    def __init__(self, config=None, **limits):
        settings = Settings(
            "unused.sock",
            "mem",
            mqtt=(MqttSettings("127.0.0.1:1883"),),
            anonymous=Rights(publish=("#",), subscribe=("#",)),
            limits=Limits(**limits),
            **(config or {}),
        )
        super().__init__(settings, clock=HandClock())

    @property
    def sessions(self):
        return self.engine.state.sessions

    def kill(self):
        """Unlike `restart`, it runs no turn."""
        self.engine = Engine(self.store, self.settings, self.clock, self)
        self.admin = self.connect()

    def join(self, client_id, filter=None, qos=2, expiry_s=FOREVER_S, window=10_000):
        listener = Listener(window)
        listener.session, _ = self.sessions.attach(
            client_id, SessionEntry(ANONYMOUS, expiry_s), False, listener
        )
        if filter:
            self.sessions.subscribe(listener.session, filter, Subscription(qos), filter != SHARED)
        return listener

    def send(self, name, *payloads, qos=1, publisher="publisher", **fields):
        """In the current turn."""
        self.clock.tick(0.001)
        topic, route_key = self.sessions.ingress.resolve(name)
        messages = [Message(payload=payload, route_key=route_key, **fields) for payload in payloads]
        options = PublishOptions(mqtt=MqttOrigin(ANONYMOUS, publisher, qos))
        self.sessions.ingress.publish(topic, make_batch(messages, options))

    def totals(self):
        return self.admin.ok(command="STATS")["mqtt"]
