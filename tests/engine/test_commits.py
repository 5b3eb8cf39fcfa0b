"""When a turn commits, and what it does while it waits for the disk."""

import pytest
from msgspec import msgpack, structs

from ppmq.backup.verifying import verify
from ppmq.config.options import subscriber_options
from ppmq.engine import engine
from ppmq.engine.core import effort, keys
from ppmq.engine.log.log import LogState
from ppmq.storage.interface import StoreFailed
from ppmq.storage.memory import MemoryStore
from tests.engine.harness import EngineHarness, HandClock, one_queue
from tests.rig import payloads


class SlowDisk(MemoryStore):
    """Calls `syncing` once the engine has used the wait. If that raises, the batch is lost."""

    def syncing(self):
        pass

    def write(self, batch, during_sync=None):
        before = {key: self.get(key) for key in batch}
        super().write(batch, during_sync)
        try:
            self.syncing()
        except StoreFailed:
            super().write(before)
            raise


def start(subscriber=None, pause_s=0.1, **topic):
    """After the usual pause, a cheap publish is not written ahead."""
    harness = EngineHarness(one_queue(topic, subscriber), SlowDisk(), HandClock())
    worker = harness.connect().subscribe()
    harness.clock.tick(pause_s)
    return harness, worker


@pytest.fixture(params=[0, 0.1], ids=["written ahead", "stored whole"])
def pause_s(request):
    return request.param


def test_a_delivery_is_built_during_the_sync_and_sent_after_it(pause_s):
    harness, worker = start(pause_s=pause_s)
    seen = []
    harness.store.syncing = lambda: seen.append((worker.held, len(worker.frames)))
    harness.publish("a", "b")
    assert (seen, payloads(worker.take())) == ([(2, 0)], ["a", "b"])


def test_what_was_built_during_a_write_that_failed_is_never_sent(pause_s):
    def fail():
        raise StoreFailed("the disk is gone")

    harness, worker = start(pause_s=pause_s)
    harness.store.syncing = fail
    with pytest.raises(StoreFailed):
        harness.publish("a")
    assert (worker.held, list(worker.frames)) == (1, [])
    del harness.store.syncing
    harness.restart()
    assert harness.connect().subscribe().take() == []


def test_the_deliveries_that_follow_the_early_one_keep_their_order(pause_s):
    harness, worker = start({"BatchSize": 2, "MaxInFlight": 10}, pause_s, Priorities=2)
    harness.publish(*({"Payload": letter, "Priority": int(letter in "bd")} for letter in "abcde"))
    assert [payloads(frame["messages"]) for frame in worker.frames] == [["a", "c"], ["e", "b"], ["d"]]


def test_a_message_that_expires_during_a_slow_sync_is_not_delivered(pause_s):
    harness, worker = start(pause_s=pause_s, Expire=True)
    harness.store.syncing = lambda: harness.clock.tick(2)
    harness.publish({"Payload": "stale", "Expires": harness.instant(1)}, "fresh")
    assert payloads(worker.take()) == ["fresh"]
    assert harness.counts() == {"expired": 1, "in_flight": 1}


def test_a_slow_sync_takes_nothing_from_the_time_for_an_ack(pause_s):
    harness, _ = start(pause_s=pause_s, AckRetry="1s", MaxAttempts=1)
    harness.store.syncing = lambda: harness.clock.tick(2)
    harness.publish("a")
    del harness.store.syncing
    for seconds, counts in [(0.9, {"in_flight": 1}), (0.2, {"dead": 1})]:
        harness.clock.tick(seconds)
        harness.settle()
        assert harness.counts() == counts


def keyed(count, payload, **fields):
    return [{"Key": str(number), "Payload": payload, **fields} for number in range(count)]


def is_fan_out_stored(harness):
    """Say whether the store holds the queue's share of all that was published."""
    topic = harness.engine.state.catalog.topics["t"]
    state = msgpack.decode(harness.store.get(keys.owned(topic.id) + keys.STATE), type=LogState)
    return not state.fan_out and state.last_offset == topic.log.state.last_offset


def test_a_costly_batch_enters_its_queue_during_the_sync_and_that_is_stored_by_the_next():
    harness, worker = start({"BatchSize": 100}, Dedupe=True)
    queue, seen = harness.engine.state.catalog.topics["t"].queues["s"], []
    harness.store.syncing = lambda: seen.append((queue.store.size(), len(worker.frames)))
    harness.publish(*keyed(100, "a"))
    assert (seen, len(worker.take()), is_fan_out_stored(harness)) == ([(100, 0)], 100, False)
    harness.clock.tick(0.25)
    harness.settle()
    assert is_fan_out_stored(harness)


def test_a_kill_before_the_next_commit_changes_nothing_that_a_client_can_see():
    harness = EngineHarness(one_queue({"Dedupe": True}), SlowDisk(), HandClock())
    harness.publish(*keyed(100, "old"))
    harness.publish(*keyed(150, "new"))
    assert (is_fan_out_stored(harness), verify(harness.store).findings) == (False, [])
    harness.engine = engine.Engine(harness.store, harness.settings, harness.clock, harness)
    assert is_fan_out_stored(harness)
    harness.restart()
    assert harness.counts() == {"ready": 150, "replaced": 100}
    assert payloads(harness.connect().subscribe().drain()) == ["new"] * 150


def test_a_costly_batch_in_the_first_turn_after_such_a_kill_enters_its_queue_once():
    harness = EngineHarness(one_queue({"Dedupe": True}), SlowDisk(), HandClock())
    harness.publish(*keyed(100, "old"))
    harness.engine = engine.Engine(harness.store, harness.settings, harness.clock, harness)
    harness.connect().tell(id=1, topic="t", messages=keyed(150, "new"))
    harness.settle()
    assert harness.engine.state.catalog.topics["t"].queues["s"].store.state.enqueued == 250


@pytest.mark.parametrize("limit", [{"MaxQueued": 10}, {"MaxBytes": 100}], ids=str)
def test_a_limit_that_is_added_after_a_kill_drops_nothing_that_was_confirmed(limit):
    harness = EngineHarness(one_queue({"Dedupe": True}), SlowDisk(), HandClock())
    harness.publish(*keyed(100, "a"))
    assert not is_fan_out_stored(harness)
    harness.settings = one_queue({"Dedupe": True, "WhenFull": "drop", **limit})
    harness.restart()
    assert harness.counts() == {"ready": 100}
    harness.publish({"Key": "one more"})
    assert harness.counts()["dropped"]


def test_a_store_that_lends_no_wait_has_the_queue_filled_after_the_reply():
    class Remote(MemoryStore):
        def write(self, batch, during_sync=None):
            super().write(batch)

    harness, seen = EngineHarness(one_queue({"Dedupe": True}), Remote()), []
    harness.admin.tell(id=1, topic="t", messages=keyed(100, "a"))
    queue = harness.engine.state.catalog.topics["t"].queues["s"]
    harness.engine.run_turn(lambda: seen.append(queue.store.size()))
    assert (seen, queue.store.size()) == ([0], 100)


def test_a_kept_job_that_a_costly_batch_replaces_is_stored_as_replaced_with_that_batch():
    harness = EngineHarness(one_queue({"Dedupe": True}), SlowDisk())
    harness.publish(*keyed(1, "old"))
    harness.connect().subscribe(keep="worker")
    harness.publish(*keyed(100, "new"))
    assert is_fan_out_stored(harness)


def test_a_kill_does_not_count_a_delay_from_an_earlier_message_whose_commit_was_put_off():
    harness = EngineHarness(one_queue(subscriber={"Delay": "5s"}), clock=HandClock())
    with harness.engine.writes.deferred:
        harness.admin.tell(topic="t", messages=[{"Payload": "as at QoS 0"}])
        harness.engine.state.publisher.flush()
    harness.clock.tick(4)
    harness.publish(*["later"] * 100)
    harness.clock.wall_ns += 2 * 10**9
    harness.restart()
    assert harness.counts() == {"ready": 1, "delayed": 100}


def test_a_job_is_stored_as_replaced_if_its_worker_began_to_keep_it_in_the_same_turn():
    harness, worker = start(Dedupe=True)
    harness.publish(*keyed(1, "old"))
    worker.tell(id=1, command="SUBSCRIBE", keep="worker", **worker.queue)
    harness.publish(*keyed(100, "new"))
    harness.restart()
    assert harness.engine.state.catalog.topics["t"].queues["s"].in_flight.superseded == {1}


@pytest.mark.parametrize(("subscriber", "fields"), [({}, {"Delay": "1s"}), ({"Delay": "1s"}, {})])
def test_a_kill_does_not_end_the_delay_of_a_version_that_replaced_one_in_flight(subscriber, fields):
    harness, worker = start({"BatchSize": 100, **subscriber}, Dedupe=True)
    harness.publish(*keyed(100, "old"))
    harness.clock.tick(1.1)
    assert len(worker.take()) == 100
    harness.publish(*keyed(100, "new", **fields))
    harness.restart()
    assert harness.counts() == {"delayed": 100, "replaced": 100}


def test_a_kill_does_not_reorder_a_group_whose_head_was_replaced_in_flight():
    harness, worker = start(Dedupe=True)
    harness.publish(*keyed(2, "old", OrderKey="g"))
    assert len(worker.take()) == 1
    harness.publish(*keyed(1, "new", OrderKey="g"), *["filler"] * 100)
    harness.restart()
    assert [m["Payload"] for m in harness.connect().subscribe().drain() if "OrderKey" in m] == ["old", "new"]


def test_a_kill_gives_an_orphan_no_new_messages():
    both = (subscriber_options("s", {"Delay": "1s"}), subscriber_options("gone", {}))
    harness = EngineHarness(structs.replace(one_queue(), subscribers=both), clock=HandClock())
    harness.admin.ok(command="BIND", topic="t", subscriber="gone")
    harness.settings = one_queue(subscriber={"Delay": "1s"})
    harness.restart()
    harness.publish(*["new"] * 100)
    harness.restart()
    assert (harness.counts(), harness.counts(subscriber="gone")) == ({"delayed": 100}, {})


def test_a_start_finishes_a_fan_out_that_replaces_calls(monkeypatch):
    harness = EngineHarness(one_queue({"Dedupe": True}))
    harness.publish({"Key": "0", "Call": "old"})
    with monkeypatch.context() as patch:
        patch.setattr(effort, "TURN", -(10**6))  # No turn can afford any enqueueing.
        harness.admin.tell(topic="t", messages=[{"Key": "0", "Call": "new"}])
        harness.engine.commit()
    assert not is_fan_out_stored(harness)
    harness.restart()
    assert harness.counts() == {"ready": 1, "replaced": 1}


def test_a_turn_counts_the_records_that_it_delivers_from():
    harness = EngineHarness(one_queue(subscriber={"BatchSize": 1000}), clock=HandClock())
    worker = harness.connect()
    worker.stalled = True
    for name in map(str, range(20)):
        harness.admin.ok(command="DECLARE", subscriber=name, options={"BatchSize": 1000})
        harness.admin.ok(command="BIND", topic="t", subscriber=name)
        worker.subscribe(subscriber=name)
    for _ in range(500):
        harness.publish("a commit of its own")
    worker.stalled = False
    harness.engine.wake(worker.client)
    harness.turn()
    assert 0 < worker.held <= 2 * effort.TURN // effort.KEYED_MESSAGE
    assert len(worker.take()) == 20 * 500


def test_acks_with_many_writes_are_committed_without_waiting(monkeypatch):
    monkeypatch.setattr(engine, "_LAZY_KEYS", 30)
    harness, worker = start({"BatchSize": 20}, Dedupe=True)
    harness.publish(
        *({"Key": str(number), "Payload": "x" * 5000} for number in range(60))
    )  # Their keys are stored.
    for _ in range(3):
        worker.tell(acks=[message["Key"] for message in worker.take()], **worker.queue)
    harness.settle()
    harness.restart()
    assert harness.counts() == {"acked": 40, "ready": 20}


def test_a_delivery_is_built_during_the_sync_behind_a_queue_that_has_no_consumer(pause_s):
    harness = EngineHarness(one_queue(auto_create=True), SlowDisk(), HandClock())
    harness.admin.ok(command="DECLARE", topic="other")
    harness.connect().subscribe(topic="other", subscriber="away").die()
    worker, seen = harness.connect().subscribe(), []
    harness.clock.tick(pause_s)
    harness.store.syncing = lambda: seen.append(worker.held)
    harness.admin.tell(id=1, topic="other", messages=[{"Payload": "a"}])
    harness.admin.tell(id=2, topic="t", messages=[{"Payload": "b"}])
    harness.turn()
    assert seen == [1]


def test_on_a_slow_disk_an_ack_joins_a_busy_publishers_next_commit():
    def stall():
        harness.clock.wall_ns += 400_000_000  # The monotonic clock leaves out a stall.

    harness, worker = start(pause_s=0)
    harness.store.syncing = stall
    harness.publish("job")
    worker.tell(acks=[message["Offset"] for message in worker.take()], **worker.queue)
    harness.publish("next")
    harness.restart()
    assert payloads(harness.connect().subscribe().drain()) == ["next"]


def test_an_early_delivery_does_not_pass_the_notice_that_made_room_for_it():
    harness, worker = start({"BatchSize": 1})
    harness.publish({"Payload": "a", "Call": "a"}, {"Payload": "b", "Call": "b"})
    worker.take()
    harness.admin.ok(command="CANCEL", topic="t", call="a")
    assert [frame.get("cancelled") or payloads(frame["messages"]) for frame in worker.frames] == [[1], ["b"]]
