"""Faults that the simulator must notice. Each is a class or module, a name in it, and a way to spoil that."""

from contextlib import suppress
from unittest.mock import patch

from ppmq.daemon.engine_loop import EngineLoop
from ppmq.daemon.fair_share import FairShare
from ppmq.daemon.native.request_stream import RequestStream
from ppmq.daemon.net.base_connection import BaseConnection
from ppmq.daemon.net.buffer_budget import BufferBudget, _Pool
from ppmq.engine.calls.registry import Calls
from ppmq.engine.calls.waiters import Waiters
from ppmq.engine.core.write_batch import WriteBatch
from ppmq.engine.engine import Engine
from ppmq.engine.log.log import Log
from ppmq.engine.mqtt_sessions.ingress import MqttIngress
from ppmq.engine.mqtt_sessions.queue import SessionQueue
from ppmq.engine.mqtt_sessions.session_log import SessionLog
from ppmq.engine.publish.receipts import Receipts
from ppmq.engine.publish.transactions import Transactions
from ppmq.engine.queue.dedupe.index import DedupeIndex
from ppmq.engine.queue.dedupe.index_buffer import IndexBuffer
from ppmq.engine.queue.dispatch import QueueDispatcher
from ppmq.engine.queue.groups import Groups, group_id
from ppmq.engine.queue.kept_jobs import KeptJobs
from ppmq.engine.queue.queue_store import QueueStore
from ppmq.engine.queue.rates import Rates
from ppmq.engine.queue.recent_losses import RecentLosses
from ppmq.engine.queue.retries import Failure, Retries
from ppmq.engine.queue.workers import Workers
from ppmq.engine.schedules.registry import Schedules
from ppmq.engine.topics.sliced_fan_out import SlicedFanOut
from ppmq.engine.topics.temporary import TemporarySubscribers
from ppmq.engine.topics.topic import Topic
from ppmq.storage.interface import StoreFailed
from ppmq.storage.leveldb import journal
from ppmq.storage.leveldb.journal import Generation, Journal
from ppmq.storage.leveldb.journaled_store import JournaledStore
from tests.simulation.disk import FILE_CALLS
from tests.simulation.store import Level


def skip(_):
    return lambda *_: None


def swallow(error):
    def spoil(method):
        def swallowing(*args):
            with suppress(error):
                method(*args)

        return swallowing

    return spoil


def with_spoiled(owner, name, spoil_inner):
    """Spoil something else, but only while the method runs."""

    def spoil(method):
        def spoiled(*args):
            with patch.object(owner, name, spoil_inner(getattr(owner, name))):
                return method(*args)

        return spoiled

    return spoil


def tear(land):
    return lambda self, batch: land(self, dict(list(batch.items())[1:]))


def lead_nowhere(_):
    return lambda self, end: Generation(b"", 0)


def forget_the_older_half(make_room):
    def forgetting(self, size_bytes):
        has_room = make_room(self, size_bytes)
        self._older = type(self._older)()
        return has_room

    return forgetting


def reply_first(run_turn):
    return lambda self, send_replies: (send_replies(), run_turn(self, lambda: None))[1]


def reverse_replies(replies):
    return lambda self: b"".join(reversed(replies(self).splitlines(keepends=True)))


def drop_the_deferred_frame(resume):
    def dropping(self, engine):
        self.deferred = None
        return resume(self, engine)

    return dropping


def forget_the_unserved(serve):
    return lambda self, waiting, work: (serve(self, waiting, work)[0], {})


def part_the_groups(append):
    def parting(self, positions, groups):
        is_rated = self._store.state.order_key_rate  # There the rate's check would notice it first.
        return append(self, positions, groups if is_rated else [group_id(str(each)) for each in positions])

    return parting


def ignore_at(handle):
    def ignoring(self, client, frame, frame_bytes):
        for message in frame.messages or ():
            if message.at:
                message.at = None
        return handle(self, client, frame, frame_bytes)

    return ignoring


def charge_an_attempt(_):
    return lambda self, reference, wait_ns: self._retry(reference, Failure("postponed", wait_ns), False)


def ignore_the_other_queues(_):
    return lambda self, consumer: min(7, (consumer.options.max_in_flight or 20) - consumer.held)


def save_before_the_first_tick(save):
    return lambda self, schedule: schedule.entry.last_s or save(self, schedule)


def store_open_calls_only(store):
    return lambda self, call, *rest: call.entry.outcome or store(self, call, *rest)


def finish_without_the_result(finish):
    return lambda self, call, queue, sent, result: finish(self, call, queue, sent, None)


def die_without_the_detail(died):
    return lambda *args: died(*args[:-1], None)


def renew(_):
    return lambda self, key: self._store(self.load(key))


def defer_every_sync(publish):
    def deferring(self, topic, batch):
        with self._writes.deferred:
            publish(self, topic, batch)

    return deferring


PLANTED = {
    # These are in the store.
    "a journal entry that is not synced": (Journal, "append", with_spoiled(FILE_CALLS, "fdatasync", skip)),
    "a failed fsync that goes unnoticed": (FILE_CALLS, "fdatasync", swallow(OSError)),
    "a replay that leaves out the second half": (
        JournaledStore,
        "_replay",
        with_spoiled(Generation, "successor", lead_nowhere),
    ),
    "reads that miss a running checkpoint": (JournaledStore, "_make_room", forget_the_older_half),
    "a half that is reused while it is vouched for": (
        Journal,
        "free_half",
        with_spoiled(journal, "_write", skip),
    ),
    "a write to LevelDB that is not atomic": (Level, "land", tear),
    "a failed commit that goes unnoticed": (WriteBatch, "commit", swallow(StoreFailed)),
    # These are in the connections.
    "replies before the commit": (Engine, "run_turn", reply_first),
    "replies out of order": (RequestStream, "replies", reverse_replies),
    "replies that outlive a failed commit": (RequestStream, "recover", skip),
    "a deferred frame that is dropped": (RequestStream, "resume", drop_the_deferred_frame),
    "a deferred frame that is never retried": (EngineLoop, "retry_waiting", skip),
    "connections that a crowded turn forgets": (FairShare, "serve", forget_the_unserved),
    "output that is not counted": (BaseConnection, "_hold_output", skip),
    "buffers that are not given back": (BufferBudget, "forget", skip),
    "waiters for buffers that are never woken": (_Pool, "wake_waiting", skip),
    # These are in the engine.
    "receipts that are forgotten": (Receipts, "remember", skip),
    "bytes that are never freed": (Log, "release", skip),
    "drops that are not counted": (QueueStore, "count_drops", skip),
    "a commit that is not stored": (Transactions, "_store", skip),
    "a dedupe index that goes stale": (DedupeIndex, "remove_at", skip),
    "an index buffer that is not rebuilt": (IndexBuffer, "_rebuild", skip),
    "a fan-out that is not resumed": (
        SlicedFanOut,
        "__init__",
        with_spoiled(SlicedFanOut, "_run_from", skip),
    ),
    "records written ahead that a start does not adopt": (Topic, "redo", skip),
    "a group that does not wait for its head": (Groups, "_append", part_the_groups),
    "a rate that a restart forgets": (Rates, "_save_queue_window", skip),
    "an order key without its rate": (Rates, "throttle", skip),
    "an At that is ignored": (Engine, "handle", ignore_at),
    "postponing that costs an attempt": (Retries, "_postpone", charge_an_attempt),
    "a tick that is not remembered": (Schedules, "_save", save_before_the_first_tick),
    "jobs that are not kept over a restart": (KeptJobs, "load", skip),
    "an outcome that is not stored": (Calls, "_store", store_open_calls_only),
    "a result that is not kept": (Calls, "finish", finish_without_the_result),
    "a call's waiter that is not told": (Waiters, "look_again", skip),
    "a result that is kept for ever": (Calls, "_expire", renew),
    "a cancel that does nothing": (Calls, "cancel", skip),
    "progress that is not stored": (Calls, "set_progress", skip),
    "a call without its MaxAttempts": (Calls, "attempt_limit", skip),
    "a failed call without its traceback": (Calls, "died", die_without_the_detail),
    "failed attempts that are not counted": (RecentLosses, "count_failures", skip),
    "QoS 0 that reaches a worker before its sync": (MqttIngress, "_has_live_reader", skip),
    "QoS 2 that is confirmed before its sync": (MqttIngress, "publish", defer_every_sync),
    "packet ids that a restart forgets": (SessionQueue, "save", skip),
    "drops for SessionBytes that are not counted": (SessionLog, "count_drops", skip),
    "a temporary subscriber that stays": (TemporarySubscribers, "_delete_if_unused", skip),
    "a temporary subscriber that goes while in use": (Workers, "is_subscribed", skip),
    "a window that is not shared": (QueueDispatcher, "_room", ignore_the_other_queues),
}
