"""Queues, exchanges and bindings, and the way of a published message through them.

A lasting queue is a topic with a subscriber of the same name. Its bindings are retained values of the topic
of exchanges, which a publisher reads. A private queue, which is exclusive or auto-deleted, is a temporary
subscriber of that topic, and its bindings are routes.
"""

import logging
import re
import time
from collections.abc import Mapping
from typing import Any

from amqp.exceptions import NotFound
from msgspec import Struct, json, structs

from ppmq.celery import routes, values
from ppmq.celery.envelope import instant
from ppmq.celery.link import Link
from ppmq.celery.routes import Pattern, level
from ppmq.client.core.channel import Reply
from ppmq.client.core.commands import unique_name
from ppmq.client.times import duration_text
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.frames import Message

log = logging.getLogger("ppmq.celery")

EXCHANGE_TYPES = frozenset({"direct", "topic", "fanout"})
_QUEUE_OPTIONS = {"Priorities": 256, "DeadTTL": "336h"}  # AMQP's priorities are 0 to 255.
_EXCHANGES_OPTIONS = {"MaxQueued": 100_000, "WhenFull": "drop"}  # A frozen monitor must not fill the disk.
_UNUSED_SECONDS = 300  # A private queue without `x-expires` waits this long for its first consumer.
_ARGUMENTS = {"x-expires", "x-message-ttl", "x-max-priority", "x-queue-type"}
# These characters of a queue's name are percent-encoded in its topic's. The dot keeps our own topics apart.
_UNFIT_FOR_TOPIC = re.compile(r"[%/+#]|^\$|(?<=^celery)\.(?=(?:results|exchanges)$)")
_PRIVATE = ""  # A binding to this queue says that private queues have been bound to the exchange.


class Queue(Struct):
    """This is a queue as one connection knows it."""

    name: str
    topic: str
    subscriber: str
    arguments: Mapping[str, Any] = {}
    priorities: int = 1
    # Only a private queue has these. Each is an exchange and a pattern.
    bindings: set[tuple[str, Pattern]] | None = None

    def address(self) -> Reply:
        return {"topic": self.topic, "subscriber": self.subscriber}

    def takes(self, exchange: str, routing_key: str) -> bool:
        """Say whether a delivered message belongs here. A route may take more than its pattern does."""
        patterns = [pattern for bound, pattern in self.bindings or () if bound == exchange]
        return not patterns or any(pattern.matches(routing_key) for pattern in patterns)


class _Binding(Struct, array_like=True):
    queue: str
    pattern: Pattern


class Topology:
    def __init__(self, link: Link, prefix: str) -> None:
        self._link, self._prefix = link, prefix
        self._exchanges = f"{prefix}celery.exchanges"
        self._open_exchanges = {"command": "OPEN", "topic": self._exchanges, "options": _EXCHANGES_OPTIONS}
        self._queues: dict[str, Queue] = {}
        self._types: dict[str, str] = {}  # The keys are exchanges.
        self._warned: set[str] = set()

    def declare_exchange(self, name: str, kind: str) -> None:
        if kind not in EXCHANGE_TYPES:
            raise Refused(
                Code.INVALID, f"exchange {quoted(name)} is of type {quoted(kind)}, which ppmq lacks"
            )
        if self._types.get(name) != kind:
            self._store(values.value(_type_key(name), kind))
            self._types[name] = kind

    def exchange_type(self, name: str) -> str:
        if name not in self._types:
            for stored in self._read(keys=[_type_key(name)]):
                self._types[name] = stored
        if name not in self._types:
            raise NotFound(f"there is no exchange {quoted(name)}")
        return self._types[name]

    def delete_exchange(self, name: str) -> None:
        found = values.read(self._link, self._exchanges, {"route": f"{_type_key(name)}/#"}, False)
        self._store(*(values.value(stored.route_key or "", "") for stored in found))
        self._types.pop(name, None)

    def declare_queue(self, name: str, is_private: bool, arguments: Mapping[str, Any]) -> Reply:
        """Return the daemon's answer to OPEN."""
        queue, known = self._new_queue(name, is_private), self._queues.get(name)
        queue.arguments = arguments
        if is_private and known and known.bindings:
            queue.bindings = known.bindings
        if ignored := arguments.keys() - _ARGUMENTS:
            self._warn_once(f"queue {quoted(name)}: ppmq ignores {', '.join(sorted(ignored))}")
        reply = self._open(queue)
        self._queues[name] = queue
        return reply

    def queue(self, name: str) -> Queue:
        """Return a queue that this connection has declared, or else look for one that another has."""
        return self._queues.get(name) or self.look_up(name)[0]

    def look_up(self, name: str) -> tuple[Queue, Reply]:
        private, lasting = self._new_queue(name, True), self._new_queue(name, False)
        # A lasting queue's subscriber may be yet to come, while a holding queue keeps its messages.
        tries = [
            (private, private.address()),
            (lasting, lasting.address()),
            (lasting, {"topic": lasting.topic}),
        ]
        frames = ({"command": "OPEN", "dry_run": True, **address} for _, address in tries)
        calls = self._link.attempt_all(frames, patient=False)
        for (queue, _), call in zip(tries, calls, strict=True):
            if call.reply:
                queue.priorities = call.reply["priorities"]
                if queue is lasting:
                    self._queues.setdefault(name, queue)
                return queue, call.reply
        error = calls[-1].error
        if error and not (isinstance(error, Refused) and error.code == Code.UNKNOWN_TOPIC):
            raise error
        raise NotFound(f"there is no queue {quoted(name)}")

    def delete_queue(self, queue: Queue) -> None:
        self._link.call({"command": "DELETE", "subscriber": queue.subscriber})
        self._queues.pop(queue.name, None)
        if queue.bindings is None:
            self._link.call({"command": "DELETE", "topic": queue.topic})
            bound = values.read(
                self._link, self._exchanges, {"route": f"bindings/+/{level(queue.name)}/+"}, False
            )
            self._store(*(values.value(stored.route_key or "", "") for stored in bound))

    def bind(self, queue: Queue, exchange: str, routing_key: str) -> None:
        pattern = self._pattern(exchange, routing_key)
        if queue.bindings is None:
            self._store(_binding(exchange, queue.name, pattern))
        elif (exchange, pattern) not in queue.bindings:
            queue.bindings.add((exchange, pattern))
            marker = {
                "topic": self._exchanges,
                "messages": [_binding(exchange, _PRIVATE, Pattern("#", True))],
            }
            self._link.call_all([*self.opening(queue), marker])

    def unbind(self, queue: Queue, exchange: str, routing_key: str) -> None:
        pattern = self._pattern(exchange, routing_key)
        if queue.bindings is None:
            self._store(values.value(_binding(exchange, queue.name, pattern).route_key or "", ""))
            return
        queue.bindings.discard((exchange, pattern))
        if (route := pattern.route(exchange)) not in (other.route(bound) for bound, other in queue.bindings):
            self._link.call({"command": "UNBIND", **queue.address(), "route": route})

    def opening(self, queue: Queue) -> list[Reply]:
        """Return the frames that make the queue if it is not there."""
        if queue.bindings is None:
            return [{"command": "OPEN", **queue.address(), "options": _QUEUE_OPTIONS}]
        ttl = duration_text(queue.arguments.get("x-expires", 0) / 1000 or _UNUSED_SECONDS)
        filters = {routes.route_key("", queue.name), *(each.route(bound) for bound, each in queue.bindings)}
        return [{**self._open_exchanges, **queue.address(), "ttl": ttl, "route": route} for route in filters]

    def publish(
        self,
        message: Message,
        priority: int,
        exchange: str,
        routing_key: str,
        patient: bool,
        timeout: float | None,
    ) -> None:
        """Return once the message is on disk in each queue that is bound for it."""
        for name in self._bound(exchange, routing_key, patient) if exchange else (routing_key,):
            try:
                queue = self._new_queue(name, True) if name == _PRIVATE else self.queue(name)
            except NotFound:
                # A reply's queue goes when its caller does, but a task without a queue is a mistake.
                log.log(logging.WARNING if message.key else logging.DEBUG, "there is no queue %r", name)
                continue
            if queue.bindings is not None:
                route_key = routes.route_key(exchange, routing_key)
                frame = _publish_frame(self._exchanges, structs.replace(message, route_key=route_key))
                self._link.call_all((self._open_exchanges, frame), patient, timeout)
            else:
                self._enqueue(queue, message, priority, patient, timeout)

    def _bound(self, exchange: str, routing_key: str, patient: bool) -> list[str]:
        """Return the names of the queues that the exchange sends this routing key to."""
        stored = self._read(patient, route=f"{_type_key(exchange)}/+/+")
        bindings = (json.decode(each, type=_Binding) for each in stored)
        return sorted({binding.queue for binding in bindings if binding.pattern.matches(routing_key)})

    def _enqueue(
        self, queue: Queue, message: Message, priority: int, patient: bool, timeout: float | None
    ) -> None:
        if (ttl_ms := queue.arguments.get("x-message-ttl")) is not None:
            expires = instant(time.time() + ttl_ms / 1000)
            message = structs.replace(message, expires=min(message.expires or expires, expires))
        priority = max(0, min(priority, queue.arguments.get("x-max-priority", priority)))
        for is_retry in (False, True):
            if priority >= queue.priorities:
                self._warn_once(f"topic {quoted(queue.topic)} has only {queue.priorities} Priorities")
            ranked = structs.replace(message, priority=max(0, queue.priorities - 1 - priority))
            try:
                self._link.call_all((_publish_frame(queue.topic, ranked),), patient, timeout)
                return
            except Refused as refusal:
                if is_retry or refusal.code not in (Code.INVALID, Code.UNKNOWN_TOPIC):
                    raise
            self._open(queue)  # The topic may have been deleted, or given fewer priorities.

    def _new_queue(self, name: str, is_private: bool) -> Queue:
        if is_private:
            return Queue(name, self._exchanges, self._prefix + name, bindings=set())
        topic = self._prefix + _UNFIT_FOR_TOPIC.sub(lambda found: f"%{ord(found[0]):02X}", name)
        return Queue(name, topic, topic)

    def _open(self, queue: Queue) -> Reply:
        reply = self._link.call_all(self.opening(queue))[-1]
        queue.priorities = reply["priorities"]
        return reply

    def _pattern(self, exchange: str, routing_key: str) -> Pattern:
        kind = self.exchange_type(exchange)
        return Pattern("#" if kind == "fanout" else routing_key, has_wildcards=kind != "direct")

    def _store(self, *messages: Message) -> None:
        self._link.call_all((self._open_exchanges, {"topic": self._exchanges, "messages": messages}))

    def _read(self, patient: bool = False, **selection: object) -> list[str]:
        return [stored.payload for stored in values.read(self._link, self._exchanges, selection, patient)]

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)


def _type_key(exchange: str) -> str:
    return f"bindings/{level(exchange)}"


def _binding(exchange: str, queue: str, pattern: Pattern) -> Message:
    route_key = f"{_type_key(exchange)}/{level(queue)}/{level(pattern.text)}"
    return values.value(route_key, json.encode(_Binding(queue, pattern)).decode())


def _publish_frame(topic: str, message: Message) -> Reply:
    frame = {"topic": topic, "messages": (message,), "receipt": unique_name()}
    return {**frame, "command": "PUBLISH2"} if message.at else frame
