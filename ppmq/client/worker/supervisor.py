"""The supervisor follows each message from delivery to ack. Of the program's code it runs only `retry`."""

import asyncio
import math
import os
import signal
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ppmq.client.aio.waiting import wait_for_event
from ppmq.client.core.channel import Call
from ppmq.client.core.inbox import MessageRef
from ppmq.client.endpoint import Endpoint
from ppmq.client.worker import logs
from ppmq.client.worker.application import Plan
from ppmq.client.worker.attempts import Attempts
from ppmq.client.worker.daemon_connection import DaemonConnection, ProgressRelay
from ppmq.client.worker.intake.activation import ActivationSource, activated_listener
from ppmq.client.worker.intake.deadlines import Deadlines
from ppmq.client.worker.intake.read_ahead import ReadAhead
from ppmq.client.worker.intake.settlements import Settlement, Settlements, ref_of
from ppmq.client.worker.intake.sources import JobSource, SubscriptionSource
from ppmq.client.worker.job import Job
from ppmq.client.worker.launch import Launcher
from ppmq.client.worker.logs import log
from ppmq.client.worker.outcomes import Failed, Outcome, Returned
from ppmq.client.worker.process import output, signals
from ppmq.client.worker.process.child import ChildCall, reap_all
from ppmq.protocol.errors import Error

_ACTIVATED_IDLE_SECONDS = 60.0
_FIRST_BUSY_SECONDS, _LONGEST_BUSY_SECONDS = 0.05, 1.0
_LATE_SIGNAL_SECONDS = 0.25
_REPEATED_SIGNAL_SECONDS = 0.5  # Wrappers such as timeout(1) pass one signal on twice.
_MOST_AWAITING_CLAIM = 100  # Up to this many jobs whose id is busy are each made up for by fetching another.
_MOST_TOPICS = 100  # Past this many, topics with no message here are forgotten.
_CANCELLED = Failed("cancelled", "cancelled", is_reported=True)


@dataclass(eq=False, slots=True)
class _Held:
    job: Job
    connection: object | None  # This is None while the job is not in flight here, as after a lost connection.
    call: ChildCall | None = None  # This is set while the job runs.
    busy_seconds: float = 0.0  # While its id is busy, it waits this long between tries.
    has_waited: bool = False  # It was already waiting for a child at the last tick of the read-ahead.


class Supervisor:
    def __init__(
        self,
        launcher: Launcher,
        endpoint: Endpoint,
        idle_seconds: float | None = None,
        count: int | None = None,
    ) -> None:
        """The worker stops after `idle_seconds` without a message, or once it has made `count` attempts."""
        self._application = launcher.application
        config = self._config = launcher.application.config
        self._daemon = DaemonConnection(endpoint, config.subscriber)
        self._attempts = Attempts(launcher, self._daemon)
        self._source: JobSource
        if listener := activated_listener():
            self._source = ActivationSource(self._daemon, config.topics, self, listener)
            idle_seconds = _ACTIVATED_IDLE_SECONDS if idle_seconds is None else idle_seconds
        else:
            # An idempotent worker does not begin jobs in order, since one whose id is busy lets others pass.
            in_order = None if config.idempotent else config.concurrency
            self._source = SubscriptionSource(self._daemon, config.topics, self, in_order)
        self._idle_seconds = idle_seconds
        self._attempts_left = math.inf if count is None else count
        self._held: dict[MessageRef, _Held] = {}
        self._waiting: deque[_Held] = deque()  # These wait for a child. Some may be no longer held.
        self._runners: set[asyncio.Task[None]] = set()  # Each of these runs one waiting job after another.
        self._deadlines: dict[tuple[str, str], Deadlines] = {}
        self._settlements = Settlements(self._daemon)
        self._read_ahead = ReadAhead(self._on_read_ahead_tick)
        self._may_read_ahead = count is None and not config.idempotent and self._application.may_read_ahead
        self._running = self._awaiting_claim = 0
        self._changed = asyncio.Event()
        self._is_stopping = count == 0
        self._signals: dict[int, float] = {}  # This holds the time at which each signal first came.
        self._is_killing = False
        self._error: BaseException | None = None

    def run(self) -> None:
        output.protect()
        logs.enable()
        # The loop is not set as the thread's, and is not of the application's policy: children inherit both.
        with (
            signals.taken_over() as has_signals,
            asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner,
        ):
            runner.run(self._run(has_signals))
        if self._error:
            raise self._error

    # The source calls the methods below on its sink.

    def take(self, job: Job, connection: object) -> None:
        ref = ref_of(job)
        if (settlement := self._settlements.unsent.pop(ref, None)) and settlement.is_ack:
            self._settlements.send(ref, settlement)
            return
        if held := self._held.get(ref):  # The job was redelivered while it is still here.
            held.job, held.connection = job, connection
        elif ref in self._settlements.lingering:
            return
        else:
            held = self._held[ref] = _Held(job, connection)
            self._queue(held)
            if len(self._held) == 1 and self._idle_seconds is not None:
                self.wake()
        self._deadlines_of(job).add(job.offset)

    def out_of_flight(self) -> Iterator[MessageRef]:
        self._settlements.flush()
        yield from (ref for ref, held in self._held.items() if held.connection is None)
        yield from reversed(self._settlements.unsent)

    def regain(self, ref: MessageRef, connection: object) -> None:
        if held := self._held.get(ref):
            self.take(held.job, connection)
        elif settlement := self._settlements.unsent.pop(ref, None):
            self._settlements.send(ref, settlement)
        else:
            self._settlements.give_back(ref)

    def connected(self) -> None:
        self._application.connected(self._daemon.channel, self.fail)
        for held in self._held.values():  # A call may have been cancelled while there was no connection.
            self._ask_if_cancelled(held.job)

    def cancel(self, topic: str, epoch: str, offset: int) -> None:
        """Stop a job as its timeout would. The daemon has dropped its message, so it is not settled."""
        if held := self._held.get((topic, epoch, offset)):
            log.info("%s is cancelled", logs.describe_job(held.job))
            if held.call:
                held.call.cancel(_CANCELLED)
            self._lose(held)

    def _ask_if_cancelled(self, job: Job) -> None:
        if job._call_id and self._daemon.channel.ready:
            frame = {"command": "CALL", "topic": job.topic, "call": job._call_id}
            self._daemon.channel.submit(frame, False, partial(self._cancel_if_told, ref_of(job)))

    def _cancel_if_told(self, ref: MessageRef, asked: Call) -> None:
        if asked.reply and asked.reply["state"] == "cancelled":
            self.cancel(*ref)

    def lose(self, connection: object) -> None:
        self._settlements.flush()
        for held in [held for held in self._held.values() if held.connection is connection]:
            self._lose(held)

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._stop()

    def wake(self) -> None:
        self._changed.set()

    # The methods below start and stop the worker.

    async def _run(self, has_signals: bool) -> None:
        loop = asyncio.get_running_loop()
        for number in signals.STOP_SIGNALS if has_signals else ():
            loop.add_signal_handler(number, self._on_signal, number)
        if has_signals and os.getpid() == 1:
            loop.add_signal_handler(signal.SIGCHLD, reap_all)
            reap_all()
        self._set_window()
        opening = asyncio.create_task(self._source.open())
        opening.add_done_callback(self._fail_if_raised)
        try:
            await self._until_stopped()
            while self._running and not self._is_killing:
                await self._next_change(None)
        finally:
            opening.cancel()
            self._stop()
            for runner in self._runners:
                runner.cancel()
            self._settlements.flush()
            await self._attempts.close()
            for deadlines in self._deadlines.values():
                deadlines.task.cancel()
            await self._requeue_unacked()

    async def _until_stopped(self) -> None:
        while not self._is_stopping:
            is_idle = self._source.is_connected and not self._held
            if not await self._next_change(self._idle_seconds if is_idle else None):
                self._stop()

    async def _next_change(self, within_seconds: float | None) -> bool:
        self._changed.clear()
        return await wait_for_event(self._changed, within_seconds)

    async def _requeue_unacked(self) -> None:
        try:
            if self._daemon.channel.ready:
                await self._source.requeue_unacked()
        except Error as error:
            if not self._error:
                log.warning("the last messages may come again: %s", error)
        finally:
            self._daemon.close()

    def _on_signal(self, number: int) -> None:
        now = time.monotonic()
        if self._signals:
            self._is_killing |= now - self._signals.get(number, -math.inf) > _REPEATED_SIGNAL_SECONDS
        elif self._running:
            log.info("stopping after %d running handlers; a second signal kills them", self._running)
        self._signals.setdefault(number, now)
        self._stop()

    def _stop(self) -> None:
        self._is_stopping = self._attempts.is_stopping = True
        self._set_window()
        self.wake()

    def _fail_if_raised(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self.fail(error)

    def _set_window(self) -> None:
        spare = self._read_ahead.count + min(self._awaiting_claim, _MOST_AWAITING_CLAIM)
        room = 0 if self._is_stopping else self._config.concurrency + spare
        self._source.set_window(int(min(room, self._attempts_left + self._running)))

    def _on_read_ahead_tick(self) -> None:
        self._set_window()
        self._give_back_waiting()
        if not self._read_ahead.count and self._daemon.channel.ready:
            # This is the last tick. What the daemon sent for the wider window arrives before this reply.
            self._daemon.channel.submit({}, False, lambda _: self._give_back_waiting())
            self._daemon.driver.pump()

    def _give_back_waiting(self) -> None:
        """Give back the jobs that slower ones have kept waiting, since another worker may be idle."""
        if self._is_stopping:
            return
        for held in list(self._waiting):
            if (held.has_waited or not self._read_ahead.count) and self._is_held(held):
                self._forget(held)
                self._settlements.give_back(ref_of(held.job))
            held.has_waited = True

    # The methods below take one message from its delivery to its ack.

    def _queue(self, held: _Held) -> None:
        self._waiting.append(held)
        if len(self._runners) < self._config.concurrency:
            self._runners.add(runner := asyncio.create_task(self._run_waiting()))
            runner.add_done_callback(self._fail_if_raised)

    async def _run_waiting(self) -> None:
        """A job that is never begun stays held, with its deadline extended, until it is requeued."""
        try:
            while self._waiting and not self._is_stopping:
                if self._is_held(held := self._waiting.popleft()):
                    await self._try(held)
        finally:
            self._runners.discard(asyncio.current_task())

    async def _try(self, held: _Held) -> None:
        job, plan = held.job, self._application.plan(held.job)
        relay = ProgressRelay(self._daemon, job)
        held.call = ChildCall(
            "run", (job, self._application.result_limit_bytes), plan.timeout_seconds, relay.take
        )
        self._running += 1
        self._attempts_left -= 1
        if not self._attempts_left:
            self._stop()
        try:
            outcome = await self._attempts.make(job, held.call, plan.is_async)
            if isinstance(outcome, Returned) and (refusal := self._application.refusal(outcome.value)):
                log.error("%s is given up: %s", logs.describe_job(job), refusal)
                outcome = Failed(refusal, refusal, dead=True, is_reported=True)
            if isinstance(outcome, Failed):
                if await self._is_not_an_attempt(outcome):
                    return
                if not (outcome.is_reported or outcome.is_postponed):
                    await self._attempts.report(job, outcome, plan.is_async)
        finally:
            relay.close()
            held.call = None
            self._running -= 1
            if self._is_stopping:
                self.wake()
        if outcome is None and held.connection is not None:
            self._wait_for_claim(held)
            return
        self._forget(held)
        if self._may_read_ahead and self._source.takes_jobs_back:
            self._read_ahead.note_finished()
        else:
            self._set_window()  # This comes before the ack, or the daemon would fill the old window.
        if outcome is not None:
            self._settle(held, plan, outcome)

    def _wait_for_claim(self, held: _Held) -> None:
        """The job's id is busy. The job waits here, and another is fetched to make up for it."""
        self._awaiting_claim += not held.busy_seconds
        held.busy_seconds = min(2 * held.busy_seconds or _FIRST_BUSY_SECONDS, _LONGEST_BUSY_SECONDS)
        asyncio.get_running_loop().call_later(held.busy_seconds, self._queue, held)
        self._set_window()

    async def _is_not_an_attempt(self, failure: Failed) -> bool:
        """Return whether the worker is stopping for a cause of its own, and should requeue the message."""
        if failure.not_an_attempt_reason == "cannot start":  # Going on would use up every message's attempts.
            self.fail(Error(failure.summary))
            return True
        if failure.not_an_attempt_reason != "terminated":
            return False
        # systemd signals every process of a service, and the worker may learn of its own signal second.
        if not self._signals:
            await asyncio.sleep(_LATE_SIGNAL_SECONDS)
        return bool(self._signals)

    def _settle(self, held: _Held, plan: Plan, outcome: Outcome) -> None:
        if isinstance(outcome, Failed):
            fields = {"reason": outcome.reason, "detail": outcome.detail, "postpone": outcome.is_postponed}
            settlement = Settlement(False, fields | plan.after_failure(held.job, outcome))
        else:
            settlement = Settlement(True, self._application.ack_fields(outcome.value))
        ref = ref_of(held.job)
        if held.connection is not None:
            # While enough jobs wait, the children have work without the room that this ack makes.
            self._settlements.send(ref, settlement, 0 < self._read_ahead.count < 2 * len(self._waiting))
        elif settlement.is_ack:
            self._settlements.send(ref, settlement)
            self._settlements.remember(ref, settlement)
        elif not self._source.is_connected:  # It is sent if the job is reclaimed, and so is no other's.
            self._settlements.remember(ref, settlement)

    def _lose(self, held: _Held) -> None:
        """Record that a job is no longer in flight here.

        A handler that has begun goes on. If its message comes again meanwhile, it is not run twice.
        """
        held.connection = None
        self._deadlines_of(held.job).discard(held.job.offset)
        if not held.call:
            self._forget(held)
            self._set_window()

    def _is_held(self, held: _Held) -> bool:
        return self._held.get(ref_of(held.job)) is held

    def _forget(self, held: _Held) -> None:
        del self._held[ref_of(held.job)]
        self._deadlines_of(held.job).discard(held.job.offset)
        self._awaiting_claim -= bool(held.busy_seconds)
        if not self._held and self._idle_seconds is not None:
            self.wake()

    def _deadlines_of(self, job: Job) -> Deadlines:
        topic, epoch = job.topic, job.epoch
        if (topic, epoch) not in self._deadlines:
            if len(self._deadlines) >= _MOST_TOPICS:
                for unused in [key for key, deadlines in self._deadlines.items() if deadlines.is_empty()]:
                    self._deadlines.pop(unused).task.cancel()
            on_gone = partial(self._on_gone, topic, epoch)
            self._deadlines[topic, epoch] = Deadlines(self._daemon, topic, epoch, on_gone)
        return self._deadlines[topic, epoch]

    def _on_gone(self, topic: str, epoch: str, offset: int) -> None:
        """The daemon sends no notice of a purged or expired call, and none at all to a dialled worker."""
        held = self._held[topic, epoch, offset]
        self._lose(held)
        if held.call:
            self._ask_if_cancelled(held.job)
            self._daemon.driver.pump()
