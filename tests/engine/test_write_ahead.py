"""A busy publisher's commits hold only records and receipts, and a start redoes the rest from those."""

import pytest
from msgspec import msgpack

from ppmq.backup.verifying import verify
from ppmq.config.settings import Settings, TopicSettings
from ppmq.engine.core import effort, keys
from ppmq.engine.log.record import Record
from ppmq.engine.topics import registry
from ppmq.storage.chunks import walk
from ppmq.storage.interface import is_record_key
from ppmq.storage.memory import MemoryStore
from tests.engine.harness import EngineHarness, HandClock, one_queue
from tests.rig import payloads


class RecordingStore(MemoryStore):
    def __init__(self):
        super().__init__()
        self.commits = []

    def write(self, batch, during_sync=None):
        is_ahead = all(is_record_key(key) or key.startswith(keys.RECEIPTS) for key in batch)
        self.commits.append("ahead" if is_ahead else "whole")
        super().write(batch, during_sync)


def start(settings=None, **topic):
    """Return a harness that has just made a commit."""
    harness = EngineHarness(settings or one_queue(topic), RecordingStore(), HandClock())
    harness.admin.ok(command="STATS")
    harness.store.commits.clear()
    return harness


def test_the_rest_of_a_run_of_publishes_is_stored_by_one_later_commit():
    b = start()
    for payload in "abc":
        b.publish(payload, receipt=payload)
    b.clock.tick(0.25)
    b.settle()
    assert b.store.commits == ["ahead", "ahead", "ahead", "whole"]


def test_a_publisher_that_pauses_between_messages_causes_one_commit_for_each():
    b = start()
    for payload in "abc":
        b.clock.tick(0.3)
        b.settle()
        b.publish(payload)
    assert b.store.commits == ["whole"] * 3


def test_a_kill_keeps_the_messages_with_their_offsets_and_receipts():
    b = start(Priorities=2)
    replies = [b.publish({"Payload": str(n), "Priority": n % 2}, receipt=str(n)) for n in range(1100)]
    assert "whole" not in b.store.commits
    report = verify(b.store)
    assert (report.findings, report.messages) == ([], 1100)
    b.restart()
    assert b.publish({"Payload": "7", "Priority": 1}, receipt="7")["offsets"] == replies[7]["offsets"]
    assert b.publish("next")["offsets"] == [1101]
    evens, odds = map(str, range(0, 1100, 2)), map(str, range(1, 1100, 2))
    assert payloads(b.connect().subscribe().drain()) == [*evens, "next", *odds]


@pytest.mark.parametrize("harm", ["gap", "corrupt"])
def test_verify_finds_a_fault_among_such_records(harm):
    b = start()
    for payload in "abc":
        b.publish(payload)
    key, stored = [pair for pair in walk(b.store) if is_record_key(pair[0])][1]
    record = msgpack.decode(stored, type=Record)
    record.count = 2
    b.store.write({key: None if harm == "gap" else msgpack.encode(record)})
    assert ("record 3" if harm == "gap" else "record 2") in str(verify(b.store).findings)


def test_verify_finds_records_beyond_the_end_of_a_log_that_no_queue_would_adopt():
    b = start(Settings("unused.sock", "mem", topics=(TopicSettings("t"),)))
    b.admin.ok(command="DECLARE", topic="t", cursor="c")
    before = dict(walk(b.store))
    b.publish("a")
    b.store.write({key: None for key, _ in walk(b.store) if not is_record_key(key)} | before)
    assert "record 1 runs past" in str(verify(b.store).findings)


def test_a_delay_or_an_end_of_expiry_that_is_edited_in_after_a_kill_applies_only_to_later_messages():
    b = start(Expire=True)
    b.publish({"Payload": "brief", "Expires": b.instant(60)}, "lasting")
    assert b.store.commits == ["ahead"]
    b.settings = one_queue(subscriber={"Delay": "1h"})
    b.restart()
    b.publish("later")
    b.clock.tick(61)
    b.settle()
    assert b.counts() == {"expired": 1, "ready": 1, "delayed": 1}


def test_what_a_start_must_redo_is_bounded(monkeypatch):
    monkeypatch.setattr(effort, "REDO", 10 * effort.QUEUE_PAGE)
    b = start()
    for _ in range(100):
        b.publish("x")
    assert 9 <= b.store.commits.count("whole") <= 11


def test_a_command_between_two_such_publishes_takes_effect_on_the_second():
    b = start(Settings("unused.sock", "mem", auto_create=True))
    epochs = [b.publish(payload)["epoch"] for payload in "ab"]
    b.admin.ok(command="DELETE", topic="t")
    reply = b.publish("c")
    assert (reply["offsets"], reply["epoch"] in epochs) == ([1], False)
    assert payloads(b.connect().subscribe().drain()) == ["c"]


def test_a_run_of_such_publishes_stops_at_the_disks_limit():
    b = start()
    b.store.set_limits(100_000, None)
    replies = [b.admin.ask(topic="t", messages=[{"Payload": "x" * 1000}]) for _ in range(200)]
    assert replies[-1]["code"] == "disk_full"
    assert 80 < b.counts()["ready"] < 100


def test_a_confirm_still_vouches_for_the_same_clients_earlier_acks():
    b = start()
    worker = b.connect().subscribe()
    b.publish("job")
    worker.tell(acks=[message["Offset"] for message in worker.take()], **worker.queue)
    b.settle()
    worker.ok(topic="t", messages=[{"Payload": "its result"}])
    b.restart()
    assert payloads(b.connect().subscribe().drain()) == ["its result"]


def test_records_are_not_written_past_one_that_waits_for_a_commit():
    b = start()
    with b.engine.writes.deferred:
        b.admin.tell(topic="t", messages=[{"Payload": "as at QoS 0"}])
        b.engine.state.publisher.flush()
    b.publish("confirmed")
    b.restart()
    assert payloads(b.connect().subscribe().drain()) == ["as at QoS 0", "confirmed"]


def test_a_publish_that_a_lazy_write_has_flushed_is_stored_before_its_confirm():
    b = start()
    b.admin.tell(id=1, topic="t", messages=[{"Payload": "confirmed"}])
    with b.engine.writes.deferred:
        b.engine.state.publisher.flush()
    b.turn()
    b.restart()
    assert b.counts() == {"ready": 1}


def test_a_head_that_was_acked_does_not_come_again_after_its_groups_next_message():
    b = start()
    worker = b.connect().subscribe()
    b.publish({"Payload": "first", "OrderKey": "g"})
    worker.tell(acks=[message["Offset"] for message in worker.take()], **worker.queue)
    b.settle()
    b.publish({"Payload": "second", "OrderKey": "g"})
    assert payloads(worker.take()) == ["second"]
    b.restart()
    assert payloads(b.connect().subscribe().drain()) == ["second"]


def test_topics_without_subscribers_are_redone_when_they_are_next_used(monkeypatch):
    monkeypatch.setattr(registry, "_CACHED_TOPICS", 4)
    b, names = start(Settings("unused.sock", "mem", auto_create=True)), "abcdefgh"
    for payload in ("1", "2"):
        for name in names:
            b.publish(payload, topic=name)
        assert len(b.engine.state.catalog.topics.loaded) <= 5
    b.publish("3", topic="h")
    assert (b.store.commits[-1], verify(b.store).findings) == ("ahead", [])
    b.restart()
    assert b.publish("4", topic="h")["offsets"] == [4]
    worker = b.connect().subscribe(topic="h")
    assert (payloads(worker.drain()), verify(b.store).findings) == (["1", "2", "3", "4"], [])


@pytest.mark.parametrize(
    ("topic", "fields"),
    [
        ({"History": {"Size": 5}}, {}),
        ({"MaxQueued": 5}, {}),
        ({"MaxBytes": 5000}, {}),
        ({}, {"Delay": "1s"}),
        ({}, {"Retain": True}),
        ({}, {"Call": "c"}),
        ({}, {"IdempotencyKey": "k"}),
    ],
    ids=str,
)
def test_a_publish_with_more_to_it_is_stored_whole(topic, fields):
    b = start(**topic)
    b.publish({"Payload": "x", **fields})
    assert b.store.commits == ["whole"]


def test_a_turn_of_many_small_publishes_stages_only_so_many_bytes_at_a_time():
    b = start()
    for _ in range(200):
        b.admin.tell(id=1, topic="t", messages=[{"Payload": "x" * 10_000}])
    assert b.engine.state.catalog.topics["t"].log.state.last_offset >= 200 - 27
