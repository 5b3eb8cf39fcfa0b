"""The connection on which the daemon pushes a consumer's messages, and on which they are settled."""

import os
from collections import deque
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from msgspec import Struct, json

from ppmq.celery.link import Link
from ppmq.celery.topology import Queue
from ppmq.client.core.channel import Reply
from ppmq.client.core.forks import notice_fork
from ppmq.client.core.heartbeat import BEAT_SECONDS
from ppmq.client.endpoint import Endpoint
from ppmq.client.errors import Unavailable
from ppmq.client.messages import Fields
from ppmq.protocol.errors import Error

UNLIMITED = 10_000  # The daemon grants no larger window by default.
_DISPATCH_SECONDS = 0.01  # After this long the event loop gets a turn, as in the solo pool after each task.


class Subscription:
    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.handlers: deque[Callable[[Delivery], None]] = deque()  # Its consumers take turns.
        self.shares_window = False
        self.unsettled = 0  # This counts what has come, and is neither acked nor given back.

    def frame(self, window: int) -> Reply:
        """Return the SUBSCRIBE frame.

        That of a private queue names no topic. If the queue were gone, naming one would make it anew, with
        the messages of every exchange.
        """
        address = (
            self.queue.address() if self.queue.bindings is None else {"subscriber": self.queue.subscriber}
        )
        options = {"max_in_flight": window, "share_window": self.shares_window, "epochs": True}
        return {"command": "SUBSCRIBE", **address, **options}


class Delivery(Struct, eq=False):
    subscription: Subscription
    epoch: str
    fields: Fields
    losses: int  # The stream had been lost this many times before it came.


class _Pushed(Struct):
    subscriber: str
    epoch: str
    messages: list[Fields]


_decode_pushed = json.Decoder(_Pushed).decode


class Stream(Link):
    """This link carries deliveries. Its consumers must hear of its loss, which requeues what they hold."""

    def __init__(self, endpoint: Endpoint, timeout: float, dial_seconds: float | None) -> None:
        super().__init__(endpoint, timeout, dial_seconds)
        self._subscriptions: dict[str, Subscription] = {}  # The keys are subscribers.
        self._inbox: deque[Delivery] = deque()
        self._prefetch = UNLIMITED
        self._losses = 0
        self._hub: Any = None
        self._heartbeat: Any = None
        self._wakeup = -1  # This descriptor is readable while the event loop has work that the socket lacks.
        self._is_dispatching = False

    def consume(
        self, queue: Queue, opening: list[Reply], handler: Callable[[Delivery], None], no_ack: bool
    ) -> None:
        subscription = self._subscription(queue)
        subscription.shares_window = not no_ack
        self.call_all([*opening, subscription.frame(UNLIMITED if no_ack else self._prefetch)])
        subscription.handlers.append(handler)

    def cancel(self, queue: Queue, handler: Callable[[Delivery], None]) -> None:
        subscription = self._subscriptions[queue.subscriber]
        subscription.handlers.remove(handler)
        if not subscription.handlers and self.socket:
            self._stop(subscription)

    def take(self, queue: Queue, limit: int) -> list[Delivery]:
        """Return up to this many of the messages that are ready now."""
        subscription = self._subscription(queue)
        if not subscription.handlers:
            subscription.shares_window = False
            self.call(subscription.frame(subscription.unsettled + limit))
        self.call({})  # A turn's deliveries come before the next turn's replies.
        taken = self._remove_from_inbox(subscription, limit)
        if not subscription.handlers:
            self._stop(subscription)
        return taken

    def set_prefetch(self, count: int) -> None:
        if count != self._prefetch:
            self._prefetch = count
            for subscription in list(self._subscriptions.values()):
                if subscription.handlers and subscription.shares_window:
                    self.send(subscription.frame(count))

    def ack(self, deliveries: Iterable[Delivery]) -> None:
        self._settle(deliveries, "acks", {})

    def requeue(self, deliveries: Iterable[Delivery]) -> None:
        self._settle(deliveries, "keys", {"command": "NACK", "reason": "requeued"})

    def reject(self, delivery: Delivery, reason: str) -> None:
        self._settle((delivery,), "keys", {"command": "NACK", "reason": reason, "dead": True})

    def give_back(self, deliveries: Iterable[Delivery]) -> None:
        """Return messages that nobody has failed at, at the cost of no attempt."""
        self._settle(deliveries, "keys", {"command": "NACK2", "postpone": True, "delay": "0s"})

    def drain(self, timeout: float | None) -> None:
        """Hand one message to its consumer, or raise TimeoutError."""
        self.wait(self._inbox.__len__, timeout)
        self.check_connected()
        if not self._inbox:
            raise TimeoutError("timed out")
        self._dispatch()

    def watch_in(self, hub: Any) -> None:
        """Have kombu's event loop dispatch the messages from now on."""
        self.unwatch()
        self.call({})
        self._hub, self._wakeup = hub, os.eventfd(len(self._inbox), os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        hub.add_reader(self.socket, self._on_readable)
        hub.add_reader(self._wakeup, self._on_wakeup)
        if len(self._channel.endpoints) > 1:
            self._heartbeat = hub.call_repeatedly(BEAT_SECONDS, self.wait, lambda: False, 0)

    def unwatch(self) -> None:
        with self.lock:
            if self._heartbeat:
                self._heartbeat.cancel()
            if self._hub:
                for source in filter(None, (self.socket, self._wakeup)):
                    self._hub.remove(source)
                os.close(self._wakeup)
            self._hub = self._heartbeat = None

    def close(self) -> None:
        notice_fork()
        self.unwatch()
        super().close()

    def reset_after_fork(self) -> None:
        """The child leaves the event loop alone, as it shares the kernel's side of that with its parent."""
        if self._hub:
            os.close(self._wakeup)
        self._hub = self._heartbeat = None
        super().reset_after_fork()

    def may_redial(self) -> bool:
        """Only a stream without consumers may redial silently, such as a pooled one that served `inspect`."""
        return not (self._hub or any(each.handlers for each in self._subscriptions.values()))

    def pushed(self, line: bytes) -> None:
        frame = _decode_pushed(line)
        if subscription := self._subscriptions.get(frame.subscriber):
            subscription.unsettled += len(frame.messages)
            self._inbox += (
                Delivery(subscription, frame.epoch, fields, self._losses) for fields in frame.messages
            )
            if not self._is_dispatching:
                self._wake()

    def lost(self, error: Error | None) -> None:
        self._inbox.clear()
        self._losses += 1
        for subscription in self._subscriptions.values():
            subscription.unsettled = 0
        if self._hub and self.socket:
            self._hub.remove(self.socket)
            self._wake()  # The event loop must raise the error, also if an ack has met it first.

    def _subscription(self, queue: Queue) -> Subscription:
        subscription = self._subscriptions.setdefault(queue.subscriber, Subscription(queue))
        subscription.queue = queue
        return subscription

    def _stop(self, subscription: Subscription) -> None:
        """End the deliveries. What consumers hold stays theirs, as a worker that shuts down is running it."""
        self.call(subscription.frame(0))
        if undispatched := self._remove_from_inbox(subscription, len(self._inbox)):
            self.give_back(undispatched)
        else:
            self._unsubscribe_if_done(subscription)

    def _remove_from_inbox(self, subscription: Subscription, limit: int) -> list[Delivery]:
        with self.lock:
            taken = [each for each in self._inbox if each.subscription is subscription][:limit]
            gone = set(taken)
            others = [each for each in self._inbox if each not in gone]
            self._inbox.clear()
            self._inbox += others
        return taken

    def _settle(self, deliveries: Iterable[Delivery], field: str, command: Reply) -> None:
        offsets: dict[tuple[Subscription, str], list[int]] = {}
        for delivery in deliveries:
            if delivery.losses != self._losses:
                raise Unavailable("the connection was lost, so the message has gone back to its queue")
            offsets.setdefault((delivery.subscription, delivery.epoch), []).append(delivery.fields.offset)
        with self.lock:
            for (subscription, epoch), settled in offsets.items():
                self.send({**command, **subscription.queue.address(), "epoch": epoch, field: settled})
                subscription.unsettled -= len(settled)
                self._unsubscribe_if_done(subscription)

    def _unsubscribe_if_done(self, subscription: Subscription) -> None:
        if not (subscription.handlers or subscription.unsettled):
            self.send({"command": "UNSUBSCRIBE", "subscriber": subscription.queue.subscriber})

    def _dispatch(self) -> None:
        delivery = self._inbox.popleft()
        if handlers := delivery.subscription.handlers:
            handlers.rotate()
            handlers[0](delivery)
        else:  # The call that was to add or cancel its consumer was interrupted.
            self._inbox.appendleft(delivery)
            self._stop(delivery.subscription)

    def _wake(self) -> None:
        if self._hub:
            os.eventfd_write(self._wakeup, 1)

    def _on_wakeup(self) -> None:
        os.eventfd_read(self._wakeup)
        self._on_readable()

    def _on_readable(self) -> None:
        self._is_dispatching = True
        try:
            self.wait(self._inbox.__len__, 0)
            self.check_connected()
            until = monotonic() + _DISPATCH_SECONDS
            while self._inbox and monotonic() < until:
                self._dispatch()
        finally:
            self._is_dispatching = False
            if self._inbox:
                self._wake()
