"""One live version of each key."""

from random import Random
from unittest.mock import patch

import pytest

from ppmq.backup.verifying import verify
from ppmq.engine.queue.dedupe import index, index_buffer
from ppmq.engine.queue.queue_store import QueueStore
from ppmq.storage.memory import MemoryStore
from tests.engine.harness import EngineHarness, HandClock, one_queue
from tests.rig import keyed, payloads


def test_a_newer_version_takes_the_place_of_a_waiting_one(harness):
    b = harness(Dedupe=True)
    b.publish(keyed("a", "old"), keyed("b", "b"))
    b.restart()
    b.publish(keyed("a", "new"), keyed("a", "newest"))
    assert payloads(b.connect().subscribe().drain()) == ["newest", "b"]
    assert b.counts() == {"acked": 2, "replaced": 2}


@pytest.mark.parametrize(("priority", "order"), [(0, "uKab"), (2, "uaKb")])
def test_a_more_urgent_version_moves_up_and_a_less_urgent_one_stays(harness, priority, order):
    b = harness(Dedupe=True, Priorities=3)
    b.publish(keyed("a", "a", 1), keyed("k", "k", 1), keyed("b", "b", 1), keyed("u", "u"))
    b.publish(keyed("k", "K", priority))
    assert payloads(b.connect().subscribe().drain()) == list(order)


def test_an_old_ack_cannot_swallow_the_new_version_of_a_key_in_flight(harness):
    b = harness({"MaxInFlight": 10}, Dedupe=True)
    b.publish(keyed("k", "old"))
    worker = b.connect().subscribe()
    worker.take()
    b.publish(keyed("k", "new"), keyed("other", "other"))
    assert payloads(worker.take()) == ["other"]
    worker.ok(acks=["k"], **worker.queue)
    assert payloads(worker.take()) == ["new"]


def test_keys_in_flight_hold_back_none_of_their_neighbours(harness):
    b = harness({"MaxInFlight": 20}, Dedupe=True)
    worker = b.connect().subscribe()
    b.publish(keyed("b", "old"), keyed("d", "old"))
    old = worker.take()
    b.publish(*(keyed(key, key) for key in "abcdef"))
    assert payloads(worker.take()) == list("acef")
    worker.ack(old)
    assert payloads(worker.take()) == list("bd")


def test_a_replaced_version_is_not_retried(harness):
    b = harness(Dedupe=True)
    b.publish(keyed("k", "old"))
    worker = b.connect().subscribe()
    old = worker.take()
    b.publish(keyed("k", "new"))
    worker.nack(old)
    assert payloads(worker.drain()) == ["new"]
    assert b.counts() == {"acked": 1, "replaced": 1}


def test_a_key_in_flight_waits_for_its_ack_although_dedupe_was_switched_on_meanwhile(harness):
    b = harness({"MaxInFlight": 10})
    b.publish("made")
    [made] = b.connect().subscribe().take()
    b.settings = one_queue({"Dedupe": True}, {"MaxInFlight": 10})
    b.restart()
    worker = b.connect().subscribe()
    assert payloads(worker.take()) == ["made"]
    b.publish(keyed(made["Key"], "given"))
    assert worker.take() == []
    worker.ok(acks=[made["Key"]], **worker.queue)
    assert payloads(worker.take()) == ["given"]


def test_a_key_is_new_again_once_its_whole_delivery_is_acknowledged(harness):
    b = harness(Dedupe=True)
    worker = b.connect().subscribe()
    for payload in ("first", "second"):
        b.publish(*(keyed(key, payload) for key in "abcdefgh"))
        assert payloads(worker.drain()) == [payload] * 8
        assert verify(b.store).findings == []
    assert b.counts() == {"acked": 16}


class WatchedStore(MemoryStore):
    key_reads = 0

    def get(self, key):
        self.key_reads += b"key-" in key
        return super().get(key)


def stored_entries(b):
    b.engine.commit()
    return sum(b"key-" in key for key in b.stored())


def test_the_latest_keys_are_neither_written_nor_read_and_are_known_after_a_restart():
    b = EngineHarness(one_queue({"Dedupe": True, "Priorities": 2}), WatchedStore())
    b.publish(*({"Key": f"key-{number}", "Payload": "old", "Priority": 1} for number in range(3000)))
    b.publish(keyed("key-7", "urgent"), {"Key": "key-8", "Payload": "long" * 500, "Priority": 1})
    b.restart()
    b.publish(*({"Key": f"key-{number}", "Payload": "new", "Priority": 1} for number in range(3001)))
    assert (stored_entries(b), b.store.key_reads, verify(b.store).findings) == (0, 0, [])
    taken = b.connect().subscribe().drain()
    assert [m["Key"] for m in taken] == [f"key-{number}" for number in (7, *range(7), *range(8, 3001))]
    assert set(payloads(taken)) == {"new"}


def test_a_long_backlog_is_replaced_again_and_again_without_reading_its_metadata():
    b = EngineHarness(one_queue({"Dedupe": True}, {"BatchSize": 1000}))
    b.publish(*(keyed(str(number), "first") for number in range(5000)))
    b.publish(*(keyed(str(number), "second") for number in range(0, 5000, 50)))
    with patch.object(QueueStore, "metadata", side_effect=AssertionError):
        b.publish(*(keyed(str(number), "third") for number in range(0, 5000, 100)))
    expected = ["first" if number % 50 else "second" if number % 100 else "third" for number in range(5000)]
    assert (verify(b.store).findings, payloads(b.connect().subscribe().drain())) == ([], expected)
    assert b.topic()["bytes"] == 0


def test_a_remembered_replacement_is_forgotten_when_a_version_that_expires_takes_its_place():
    b = EngineHarness(one_queue({"Dedupe": True, "Expire": True}, {"BatchSize": 1000}), clock=HandClock())
    b.publish(*(keyed(str(number), "first") for number in range(5000)))
    b.publish(keyed("0", "second"))
    b.publish({**keyed("0", "third"), "Expires": b.instant(5)})
    b.publish(keyed("0", "last"))
    b.clock.tick(10)
    assert payloads(b.connect().subscribe().drain()) == ["last"] + ["first"] * 4999
    assert (b.topic()["bytes"], verify(b.store).findings) == (0, [])


def test_the_oldest_keys_are_written_once_the_buffer_is_full(monkeypatch):
    monkeypatch.setattr(index_buffer, "_MOST_WEIGHT", 3000)
    b = EngineHarness(one_queue({"Dedupe": True}))
    b.publish(*(keyed(f"key-old-{number}", "") for number in range(5)))
    for _ in range(100):
        b.publish(*(keyed(f"key-{number}", "") for number in range(100)))
    b.publish(keyed("key-late", ""), keyed("key-old-0", ""))
    assert (stored_entries(b), b.counts()["ready"], verify(b.store).findings) == (105, 106, [])


def test_a_backlog_that_outgrows_the_buffer_has_all_its_keys_written(monkeypatch):
    monkeypatch.setattr(index_buffer, "_MOST_WEIGHT", 3000)
    b = EngineHarness(one_queue({"Dedupe": True}))
    for payload in ("old", "new"):
        for first in range(0, 10_000, 100):
            b.publish(*(keyed(f"key-{number}", payload) for number in range(first, first + 100)))
        assert (stored_entries(b), verify(b.store).findings) == (10_000, [])
    assert payloads(b.connect().subscribe().drain()) == ["new"] * 10_000
    assert stored_entries(b) == 0


def test_keys_of_large_messages_are_written_at_once_so_that_a_start_need_not_read_those():
    b = EngineHarness(one_queue({"Dedupe": True}))
    b.publish(keyed("key-small", "x"))
    b.publish(keyed("key-large", "x" * 10_000))
    assert stored_entries(b) == 2


def test_a_deleted_topic_gives_its_share_of_the_buffer_back(monkeypatch):
    monkeypatch.setattr(index_buffer, "_MOST_WEIGHT", 150)
    b = EngineHarness(one_queue({"Dedupe": True}))
    b.admin.ok(command="DECLARE", topic="other", subscriber="s", options={"Dedupe": True})
    b.publish(*(keyed(f"key-{number}", "") for number in range(100)), topic="other")
    b.admin.ok(command="DELETE", topic="other")
    b.publish(*(keyed(f"key-{number}", "") for number in range(100)))
    assert (stored_entries(b), verify(b.store).findings) == (0, [])


def test_keys_with_the_same_bytes_in_memory_stay_apart(harness):
    b, names = harness(Dedupe=True), ["ab", "\u6261", "ab\0", "a\0b\0", "\u6261\x01", "\U00016261"]
    b.publish(*(keyed(name, name) for name in names))
    assert payloads(b.connect().subscribe().drain()) == names


def test_new_keys_are_looked_up_in_the_store_only_from_a_restart_until_the_queue_is_empty(monkeypatch):
    monkeypatch.setattr(index_buffer, "_MOST_WEIGHT", 0)
    b = EngineHarness(one_queue({"Dedupe": True}), WatchedStore())

    def reads(batch):
        b.store.key_reads = 0
        b.publish(*(keyed(f"key-{batch}-{number}", "") for number in range(100)))
        return b.store.key_reads

    assert reads(1) + reads(2) < 10  # two keys may share a slot
    assert b.counts() == {"ready": 200}
    b.restart()
    assert reads(3) == 100
    b.connect().subscribe().drain()
    assert reads(4) < 10


@pytest.mark.parametrize("slots", [1, 4, 256])
def test_a_crowded_filter_misses_no_repeat(monkeypatch, slots):
    monkeypatch.setattr(index_buffer, "_MOST_WEIGHT", 200)
    monkeypatch.setattr(index, "_SLOTS", slots)
    b, random = EngineHarness(one_queue({"Dedupe": True}, {"BatchSize": 100})), Random(slots)
    for turn in range(4):
        waiting = {}
        for most in (700, 150, 150):
            names = [str(random.randrange(900)) for _ in range(most)]
            b.publish(*(keyed(name, f"{turn} {most}") for name in names))
            waiting |= dict.fromkeys(names, f"{turn} {most}")
            worker = b.connect().subscribe()
            taken = worker.take()
            worker.tell(command="UNSUBSCRIBE", acks=[m["Offset"] for m in taken], **worker.queue)
            assert all(waiting.pop(m["Key"]) == m["Payload"] for m in taken)
        worker = b.connect().subscribe()
        assert [(m["Key"], m["Payload"]) for m in worker.drain()] == list(waiting.items())
        worker.die()


def test_a_version_is_acked_when_nothing_is_left_in_the_page_of_its_position():
    b = EngineHarness(one_queue({"Dedupe": True}), MemoryStore(), HandClock())
    for _ in range(12):
        b.admin.ok(topic="t", messages=[{"Key": "k", "Payload": str(number)} for number in range(100)])
    b.restart()
    assert [message["Payload"] for message in b.connect().subscribe("t", "s").drain()] == ["99"]
    assert b.topic()["subscribers"]["s"]["acked"] == 1
