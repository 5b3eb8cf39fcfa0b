"""Carries messages one way. The source gets its PUBACK only after the target's, so a kill loses nothing."""

import hashlib
import logging
import time
from collections import deque

from msgspec import Struct
from paho.mqtt.client import MQTTMessage
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from ppmq.bridge.peer import LinkDown, Peer, explained, new_properties
from ppmq.protocol.addresses import grants, is_literal
from ppmq.protocol.errors import MQTT_CODE_PROPERTY, Code, quoted

VIA = "ppmq-via"  # This user property lists the marks of the bridges that a message has crossed.
_CARRIED = ("PayloadFormatIndicator", "MessageExpiryInterval", "ContentType", "CorrelationData")
# These are Not authorized, Topic Name invalid and Payload format invalid, which no retry can mend.
_FINAL_REASONS = {0x87, 0x90, 0x99}
_RETRY_S = 1.0

log = logging.getLogger("ppmq")


class _Pending(Struct, gc=False):
    message: MQTTMessage
    is_settled: bool = False


class Forwarder:
    def __init__(
        self, source: Peer, target: Peer, epoch: str, inward: tuple[str, ...] | None, label: str
    ) -> None:
        """`inward` has the filters if the target is the daemon. `epoch` tells that daemon from all others."""
        self._source, self._target, self._epoch, self._inward = source, target, epoch, inward
        self._label = label
        source.on_message, target.on_puback = self._take, self._answered
        self._pending: deque[_Pending] = deque()  # The source awaits a PUBACK for these.
        self._sent: dict[int, _Pending] = {}  # The target has yet to answer these. The keys are packet ids.
        self._retry_s = 0.0
        self.held_back: str | None = None  # While the target has no room, this is what it said.
        self.refused = 0

    def is_idle(self) -> bool:
        return not self._sent

    def retry(self) -> None:
        """While the target has no room, offer it the oldest message now and then."""
        if self.held_back and not self._sent and time.monotonic() >= self._retry_s:
            self._send(self._pending[0])

    def _take(self, message: MQTTMessage) -> None:
        # The other broker's session may still have the subscriptions of an earlier config.
        is_wanted = self._inward is None or any(grants(filter, message.topic) for filter in self._inward)
        pending = _Pending(message, is_settled=not is_wanted or self._has_looped(message))
        if message.qos:
            self._pending.append(pending)
        if not (pending.is_settled or (message.qos and self.held_back)):
            self._send(pending)
        self._acknowledge()

    def _send(self, pending: _Pending) -> None:
        message, target = pending.message, self._target
        qos = min(message.qos, 1, target.limit("MaximumQoS", 1))
        retain = bool(message.retain and target.limit("RetainAvailable", 1))
        properties = self._properties(message) if target.is_v5 else None
        sent = target.client.publish(message.topic, message.payload, qos, retain, properties)
        if sent.rc:
            raise LinkDown(f"{target.name} leaves messages unanswered")
        if qos:
            self._sent[sent.mid] = pending
        else:
            pending.is_settled = True

    def _answered(self, packet_id: int, reason: ReasonCode, properties: Properties) -> None:
        pending, cause = self._sent.pop(packet_id), explained(reason, properties) if reason.is_failure else ""
        if self.held_back and pending is not self._pending[0]:
            return  # It has overtaken one that was refused, so it will be sent again after that.
        if cause and not _is_final(reason, properties):
            self.held_back, self._retry_s = f"{self._target.name} says: {cause}", time.monotonic() + _RETRY_S
            return
        if cause:
            self.refused += 1
            name, target = quoted(pending.message.topic), self._target.name
            log.warning("%s: dropped a message to %s, which %s refuses: %s", self._label, name, target, cause)
        pending.is_settled = True
        if self.held_back:
            self.held_back = None
            unanswered = set(map(id, self._sent.values()))  # A broker may answer out of order.
            for later in self._pending:
                if not (later.is_settled or id(later) in unanswered):
                    self._send(later)
        self._acknowledge()

    def _acknowledge(self) -> None:
        while self._pending and self._pending[0].is_settled:
            message = self._pending.popleft().message
            self._source.client.ack(message.mid, message.qos)

    def _mark(self, message: MQTTMessage, is_inward: bool) -> str:
        """The mark depends on the topic name, so a reply that copies its request's properties passes."""
        return hashlib.sha256(f"{self._epoch} {is_inward} {message.topic}".encode()).hexdigest()[:10]

    def _has_looped(self, message: MQTTMessage) -> bool:
        """A message leaves this daemon by its bridges once, and does not come in after it has been here."""
        marks = [mark for name, value in _pairs(message) if name == VIA for mark in value.split()]
        ways = (False,) if self._inward is None else (False, True)
        return bool(marks) and any(self._mark(message, is_inward) in marks for is_inward in ways)

    def _properties(self, message: MQTTMessage) -> Properties:
        given, properties, pairs = message.properties, new_properties(PacketTypes.PUBLISH), _pairs(message)
        for name in _CARRIED:
            if hasattr(given, name):
                setattr(properties, name, getattr(given, name))
        if (response_topic := getattr(given, "ResponseTopic", "")) and is_literal(response_topic):
            properties.ResponseTopic = response_topic
        marks = [value for name, value in pairs if name == VIA] + [self._mark(message, bool(self._inward))]
        properties.UserProperty = [pair for pair in pairs if pair[0] != VIA] + [(VIA, " ".join(marks))]
        return properties


def _is_final(reason: ReasonCode, properties: Properties) -> bool:
    """Say whether a retry would be refused too. Only a ppmq daemon tells a limit from a lack of room."""
    is_past_limit = (MQTT_CODE_PROPERTY, Code.TOO_LARGE) in getattr(properties, "UserProperty", ())
    return reason.value in _FINAL_REASONS or is_past_limit


def _pairs(message: MQTTMessage) -> list[tuple[str, str]]:
    return getattr(message.properties, "UserProperty", [])
