"""This is the outbox as a program uses it."""

import math
import os
import weakref
from pathlib import Path
from typing import Self, Unpack

from msgspec import ValidationError, convert, json

from ppmq.client.endpoint import Endpoint, StrPath, find_endpoint
from ppmq.client.errors import Closed
from ppmq.client.messages import Fields, Options, Outgoing, Payload, StoredMessage
from ppmq.client.outbox.relay import OutboxRelay
from ppmq.client.outbox.spool import Entry, Spool, fork_lock, interrupts_use
from ppmq.client.times import Duration, seconds
from ppmq.protocol import frames
from ppmq.protocol.addresses import check_name, check_route_key
from ppmq.protocol.errors import Code, Refused, quoted

_decode_message = json.Decoder(frames.Message).decode


class Outbox:
    """An outbox publishes through a folder, so the daemon need not be up. Messages arrive in order, and once.

    Threads may share it, it survives a fork, and any number of processes may open one folder.
    """

    def __init__(self, folder: StrPath, address: StrPath | Endpoint | None = None) -> None:
        self._endpoint = find_endpoint(address)
        self._spool = Spool(Path(folder).expanduser().absolute())
        self._is_closed = False
        self._start_relay()

    def publish(self, topic: str, payload: Payload, **options: Unpack[Options]) -> None:
        """Publish a message, and return once it is on this host's disk."""
        message = bytes(Outgoing(payload, **options)._encoded)
        _check(topic, message)
        relay = self._own_relay()
        self._spool.put(str.__str__(topic), message)  # This makes a plain text of a subclass's.
        with fork_lock():  # The lock lets a signal handler see that it has interrupted this.
            relay.wake()

    def flush(self, timeout: Duration | None = None) -> bool:
        """Wait until all that waits now is with the daemon or set aside. Return False after `timeout`."""
        return self._own_relay().wait(math.inf if timeout is None else seconds(timeout), math.inf)

    def pending(self) -> int:
        """Return how many messages wait in the folder, from all processes."""
        return self._spool.count()

    def refused(self, limit: int = 100) -> list[StoredMessage]:
        """List the oldest messages that the daemon has refused for good, each with its `reason`."""
        return [_as_stored_message(entry, reason) for entry, reason in self._spool.refused(limit)]

    def retry_refused(self) -> int:
        """Queue the refused messages again, behind those that wait, and return how many there were."""
        relay = self._own_relay()
        count = self._spool.clear_refused(requeue=True)
        relay.wake()
        return count

    def discard_refused(self) -> int:
        return self._spool.clear_refused(requeue=False)

    def close(self) -> None:
        """Close it, after sending for a few more seconds if the daemon is up.

        The rest stays in the folder.
        """
        self._is_closed = True
        if interrupts_use():
            self._relay.abandon()
        else:
            self._relay.close()
            self._spool.disconnect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _own_relay(self) -> OutboxRelay:
        """Return this process's relay. A forked child starts its own, as no thread survives a fork."""
        with fork_lock():
            if self._is_closed:
                raise Closed("the outbox is closed")
            if self._relay.pid != os.getpid():
                self._start_relay()
            return self._relay

    def _start_relay(self) -> None:
        self._relay = OutboxRelay(self._spool, self._endpoint)
        weakref.finalize(self, self._relay.abandon).atexit = False


def _check(topic: str, message: bytes) -> None:
    """Refuse what no daemon would take, while the caller can still be told."""
    if not isinstance(topic, str):
        raise Refused(Code.INVALID, f"a topic is a name, not {quoted(topic)}")
    try:
        check_name("topic", topic)
        if route_key := _decode_message(message).route_key:
            check_route_key(route_key)
    except (ValueError, ValidationError) as error:
        raise Refused(Code.INVALID, str(error)) from None


def _as_stored_message(entry: Entry, reason: str) -> StoredMessage:
    fields = {**json.decode(entry.message), "Offset": 0, "Reason": reason}
    return StoredMessage(entry.topic, convert(fields, Fields))
