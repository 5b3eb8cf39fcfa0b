"""A device publishes at QoS 1 to one with a lasting session, which must get every message, in order."""

import socket
from functools import partial

from tests.load.work import Work
from tests.mqtt.device import DISCONNECT, PUBACK, Device, packet
from tests.network_rig import port_of

_CONNACK = 0x20
_NAME = "readings/hall"
_BACKLOG = 200  # This is far below the size at which a session drops messages.


class MqttSession(Work):
    def __init__(self, target, others):
        super().__init__(target, others)
        self.confirmed = self.arrived = 0  # The payloads count from 1.
        self._keep_connected = partial(target.keep_connected, dial=_Device)

    def set_up(self):
        def subscribe(device):
            _resume(device)
            assert device.subscribe(_NAME) == 1
            device.leave()

        self._keep_connected(subscribe)

    def publishers(self):
        return [partial(self._keep_connected, self._publish)]

    def readers(self):
        return [partial(self._keep_connected, self._receive)]

    def is_drained(self):
        counts = self._counts()
        return not (counts["ready"] or counts["in_flight"])

    def check(self):
        assert self.arrived >= self.confirmed, "a confirmed MQTT message never came"
        counts = self._counts()
        assert counts["acked"] == counts["enqueued"] >= self.confirmed

    def summary(self):
        return f"{self.confirmed:,} by MQTT"

    def _counts(self):
        return self.target.ask(command="STATS")["mqtt"]["clients"]["display"]

    def _publish(self, device):
        device.connect("sensor")
        for _ in self.target.rounds(lambda: self.confirmed - self.arrived > _BACKLOG):
            if (reason := device.publish(_NAME, str(self.confirmed + 1))) < 0x80:
                self.confirmed += 1
            else:
                self.target.note_refusal("mqtt", reason)

    def _receive(self, device):
        assert _resume(device), "the session was lost"
        last = 0
        while True:
            message = device.take()
            number = int(message.payload)
            # A number comes twice if the publisher sent it twice, or if a connection ended before its ack.
            assert last <= number <= self.arrived + 1, "an MQTT message was skipped or overtaken"
            last = number
            if number > self.arrived:
                self.arrived = number
                self.steps += 1
            device.answer(PUBACK, message.id)


def _resume(device):
    """Connect as the lasting session's client, and return whether the session was there."""
    return device.connect("display", clean=False, SessionExpiryInterval=0xFFFFFFFF).resumed


class _Device(Device):
    """Takes a refused or ended connection for a fault to wait out, where a plain Device would fail."""

    def __init__(self, daemon):
        super().__init__(port_of(daemon, "Mqtt"))
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def read(self):
        found = super().read()
        if not found or found[0] == DISCONNECT or (found[0] == _CONNACK and found[1][1]):
            raise ConnectionError("the daemon ended the connection")
        return found

    def leave(self):
        self.send(packet(DISCONNECT))
