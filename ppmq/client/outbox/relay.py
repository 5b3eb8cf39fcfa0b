"""A relay is the thread that sends an outbox's messages to the daemon. Each process has its own."""

import atexit
import contextlib
import logging
import os
import threading
import time
from collections.abc import Iterator

from msgspec import Raw, Struct, json

from ppmq.client.endpoint import Endpoint
from ppmq.client.outbox.spool import Entry, Row, Spool
from ppmq.client.sync.client import connect
from ppmq.protocol.errors import Code, Error, Refused, quoted

log = logging.getLogger("ppmq.outbox")

_ROUND_MESSAGES = 500
_ROUND_BYTES = 512 << 10
_IDLE_POLL_SECONDS = 1.0  # Polling finds the messages that an ended process has left.
_LOCK_RETRY_SECONDS = 0.02
_POLL_SECONDS = 0.01
_STALL_SECONDS, _CLOSING_SECONDS = 0.5, 5.0
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 2.0
# These refusals may pass. After UNKNOWN_COMMAND, a message waits for a daemon that knows OrderKey and At.
_TRANSIENT = (Code.QUEUE_FULL, Code.DISK_FULL, Code.UNAVAILABLE, Code.UNKNOWN_COMMAND)


class _VersionedFields(Struct, rename="pascal"):
    order_key: object = None
    at: object = None


_decode_versioned = json.Decoder(_VersionedFields).decode


class OutboxRelay:
    def __init__(self, spool: Spool, endpoint: Endpoint) -> None:
        self.pid = os.getpid()
        self._spool = spool
        self._mq = connect(endpoint)
        self._wakeup = threading.Event()
        self._stopped = threading.Event()
        # This is the last row that the daemon has confirmed and the spool still holds.
        self._confirmed: Row | None = None
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._run, name="ppmq-outbox", daemon=True)
        _relays.add(self)
        self._thread.start()

    def wake(self) -> None:
        self._wakeup.set()

    def abandon(self) -> None:
        """Have the thread end once all is sent.

        It takes no lock, so a finalizer or signal handler may call it.
        """
        self._is_abandoned = True

    def wait(self, within_seconds: float, stall_seconds: float) -> bool:
        """Wait until some process's relay has sent all that waits now, and return whether that happened."""
        self.wake()
        began = moved = time.monotonic()
        first, goal = self._spool.span() or (0, 0)
        while (span := self._spool.span()) and span[0] <= goal:
            now = time.monotonic()
            if span[0] != first:
                first, moved = span[0], now
            if now - began >= within_seconds or now - moved >= stall_seconds:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def close(self) -> None:
        if self.pid != os.getpid() or self._stopped.is_set():
            return
        try:
            with contextlib.suppress(Error):
                self.wait(_CLOSING_SECONDS, _STALL_SECONDS)
        finally:
            self._stopped.set()
            self._wakeup.set()
            self._mq.close()
            self._thread.join()

    def _run(self) -> None:
        try:
            self._serve()
        finally:
            self._mq.close()
            self._spool.disconnect()
            _relays.discard(self)

    def _serve(self) -> None:
        pause_seconds = 0.0  # This is set while sending fails.
        while not self._stopped.is_set():
            self._wakeup.clear()
            # This is read before the round, so that the round sees the last message.
            is_abandoned = self._is_abandoned
            try:
                rest_seconds = self._round()
            # The process may be out of descriptors or threads.
            except (Error, OSError, RuntimeError) as error:
                if not pause_seconds and not self._stopped.is_set():
                    log.warning("the outbox in %r waits: %s", str(self._spool.folder), error)
                pause_seconds = min(max(2 * pause_seconds, _FIRST_PAUSE_SECONDS), _LONGEST_PAUSE_SECONDS)
                self._stopped.wait(pause_seconds)
            else:
                pause_seconds = 0.0
                if is_abandoned and rest_seconds:  # Nothing is left, or another relay is sending it.
                    return
                if not self._stopped.is_set():
                    self._wakeup.wait(rest_seconds)

    def _round(self) -> float:
        """Send the oldest messages, and return the seconds until it should look again."""
        if not self._spool.span():
            return _IDLE_POLL_SECONDS
        with self._spool.send_lock() as is_mine:
            if not is_mine:
                return _LOCK_RETRY_SECONDS
            try:
                for rows in _frames(self._spool.head(_ROUND_MESSAGES, _ROUND_BYTES)):
                    self._send(rows)
            finally:
                self._remove_confirmed()
            self._spool.shrink()
        return 0

    def _send(self, rows: list[Row]) -> None:
        """Send the rows. A refused frame is halved until what fits is stored and the bad message is alone."""
        first, messages = rows[0].entry, [Raw(row.entry.message) for row in rows]
        command = "PUBLISH2" if any(_is_versioned(row.entry.message) for row in rows) else None
        try:
            self._mq.request(
                command,
                topic=first.topic,
                messages=messages,
                producer=first.producer,
                sequence=first.sequence,
            )
        except Refused as refusal:
            if len(rows) > 1:
                self._send(rows[: len(rows) // 2])
                self._send(rows[len(rows) // 2 :])
            elif refusal.code in _TRANSIENT:
                raise
            else:
                self._set_aside(rows[0], refusal)
        else:
            self._confirmed = rows[-1]

    def _set_aside(self, row: Row, refusal: Refused) -> None:
        self._mq.request(None)  # This raises too if the login is at fault, and not the message.
        self._spool.set_aside(row, str(refusal))
        log.error(
            "the outbox in %r has set aside a message for %s, which Outbox.refused lists: %s",
            str(self._spool.folder),
            quoted(row.entry.topic),
            refusal,
        )

    def _remove_confirmed(self) -> None:
        row, self._confirmed = self._confirmed, None
        if row:
            self._spool.remove_through(row)


_relays: set[OutboxRelay] = set()


@atexit.register
def _close_all() -> None:
    for relay in list(_relays):
        relay.close()


def _frames(rows: list[Row]) -> Iterator[list[Row]]:
    """Group the rows into frames, each with one topic, one producer and consecutive sequence numbers."""
    frame: list[Row] = []
    for row in rows:
        if frame and not _follows(row.entry, frame[-1].entry):
            yield frame
            frame = []
        frame.append(row)
    if frame:
        yield frame


def _is_versioned(message: bytes) -> bool:
    """Say whether it has OrderKey or At. A tag may have such a name too, so a match is decoded."""
    has_name = b'"OrderKey":' in message or b'"At":' in message
    return has_name and _decode_versioned(message) != _VersionedFields()


def _follows(entry: Entry, last: Entry) -> bool:
    return (entry.topic, entry.producer, entry.sequence) == (last.topic, last.producer, last.sequence + 1)
