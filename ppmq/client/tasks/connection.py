"""One connection serves all of a process's threads and event loops, however many of them wait for calls."""

import asyncio
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic

from msgspec import json

from ppmq.client.aio.waiting import wait_for_event
from ppmq.client.core.channel import Call, Channel, Reply
from ppmq.client.endpoint import Endpoint
from ppmq.client.sync.driver import ThreadDriver
from ppmq.protocol.errors import Code, Error, Refused

ENDED = ("done", "failed", "cancelled")
TOO_OLD = "the daemon is too old for ppmq.Tasks; upgrade it"

# However short a wait's timeout is, the daemon gets this long to say that the call has ended already.
_FIRST_ANSWER_SECONDS = 1.0


class _Wait:
    """Everybody who waits for one call shares this."""

    def __init__(self) -> None:
        self.wakers: set[Callable[[], object]] = set()
        self.asking: Call | None = None
        self.status: Reply | None = None
        self.error: Error | None = None

    def seconds_left(self, began: float, timeout: float | None) -> float | None:
        if self.error or (self.status and self.status["state"] in ENDED):
            return 0
        if timeout is None:
            return None
        return max(0, began + (timeout if self.status else max(timeout, _FIRST_ANSWER_SECONDS)) - monotonic())

    def outcome(self) -> Reply | None:
        if self.error:
            raise _explained(self.error)
        return self.status


class _Waits:
    """This is the channel's listener while anybody waits. Its callers hold the driver's lock."""

    def __init__(self, channel: Channel, topic: str) -> None:
        self._channel, self._topic, self._pid = channel, topic, os.getpid()
        self._by_id: dict[str, _Wait] = {}

    def add(self, call_id: str, wake: Callable[[], object]) -> _Wait:
        if not (wait := self._by_id.get(call_id)):
            self._ask(call_id, wait := _Wait())
            self._by_id[call_id], self._channel.listener = wait, self
        wait.wakers.add(wake)
        return wait

    def remove(self, call_id: str, wait: _Wait, wake: Callable[[], object]) -> None:
        wait.wakers.discard(wake)
        if not wait.wakers and self._by_id.get(call_id) is wait:
            self._forget(call_id)
            self._channel.send({"command": "CALL", "topic": self._topic, "call": call_id, "wait": False})

    def opened(self) -> None:
        for call_id, wait in self._by_id.items():
            if wait.asking is None:  # The channel resends the others itself.
                self._ask(call_id, wait)

    def pushed(self, line: bytes) -> None:
        status = json.decode(line)
        error = Refused(**status["error"]) if "error" in status else None
        self._update(status.get("call"), status, error)

    def lost(self, error: Error | None) -> None:
        if os.getpid() != self._pid:  # The waiting threads and loops are the parent's.
            self._channel.listener = None
        elif error:
            for call_id in list(self._by_id):
                self._update(call_id, None, error)

    def is_full(self) -> bool:
        return False

    def release(self) -> None:
        self._channel.close()

    def _ask(self, call_id: str, wait: _Wait) -> None:
        def answered(call: Call) -> None:
            wait.asking = None
            self._update(call_id, call.reply, call.error)

        frame = {"command": "CALL", "topic": self._topic, "call": call_id, "wait": True}
        wait.asking = self._channel.submit(frame, repeatable=True, on_done=answered)

    def _update(self, call_id: str, status: Reply | None, error: Error | None) -> None:
        if wait := self._by_id.get(call_id):
            wait.error, wait.status = error, status
            if error or (status and status["state"] in ENDED):
                self._forget(call_id)
            for wake in wait.wakers:
                wake()

    def _forget(self, call_id: str) -> None:
        if asking := self._by_id.pop(call_id).asking:
            self._channel.withdraw(asking)
        if not self._by_id:
            self._channel.listener = None


class Connection:
    """A thread drives it, so that it belongs to no event loop. Every request must be safe to repeat."""

    def __init__(self, endpoint: Endpoint, timeout: float | None, topic: str) -> None:
        self._channel = Channel(endpoint, timeout)
        self._driver = ThreadDriver(self._channel)
        self._waits = _Waits(self._channel, topic)
        weakref.finalize(self, self._driver.abandon).atexit = False

    def request(self, frame: Reply) -> Reply:
        try:
            return self._driver.call(frame).reply or {}
        except Refused as refusal:
            raise _explained(refusal) from None

    async def arequest(self, frame: Reply) -> Reply:
        answered, channel = asyncio.Event(), self._channel
        wake = _waker(answered)
        with self._driver.lock:
            call = channel.submit(frame, repeatable=True, on_done=lambda _: wake())
            self._driver.pump()
        try:
            await wait_for_event(answered, channel.timeout)
        finally:
            with self._driver.lock:
                channel.withdraw(call)
        if call.reply is None:
            raise _explained(channel.failure_of(call))
        return call.reply

    def wait(self, call_id: str, timeout: float | None) -> Reply | None:
        """Return the call's status once it has ended, or after the timeout. None is for no answer."""
        changed, began = threading.Event(), monotonic()
        with self._waiting(call_id, changed.set) as wait:
            while (seconds := wait.seconds_left(began, timeout)) != 0:
                changed.wait(seconds and min(seconds, threading.TIMEOUT_MAX))
                changed.clear()
            return wait.outcome()

    async def await_(self, call_id: str, timeout: float | None) -> Reply | None:
        changed, began = asyncio.Event(), monotonic()
        with self._waiting(call_id, _waker(changed)) as wait:
            while (seconds := wait.seconds_left(began, timeout)) != 0:
                await wait_for_event(changed, seconds)
                changed.clear()
            return wait.outcome()

    @contextlib.contextmanager
    def _waiting(self, call_id: str, wake: Callable[[], object]) -> Iterator[_Wait]:
        with self._driver.lock:
            wait = self._waits.add(call_id, wake)
            self._driver.pump()
        try:
            yield wait
        finally:
            with self._driver.lock:
                self._waits.remove(call_id, wait, wake)
                self._driver.pump()


def _waker(event: asyncio.Event) -> Callable[[], None]:
    """Return a function by which any thread sets an event of the running loop."""
    set_soon = partial(asyncio.get_running_loop().call_soon_threadsafe, event.set)

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # It is raised if the loop has closed.
            set_soon()

    return wake


def _explained(error: Error) -> Error:
    is_too_old = isinstance(error, Refused) and error.code == Code.UNKNOWN_COMMAND
    return Refused(Code.UNKNOWN_COMMAND, TOO_OLD) if is_too_old else error
