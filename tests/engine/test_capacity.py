"""MaxQueued and MaxBytes, and the cursors that hold a log."""

import pytest
from msgspec import json

from ppmq.engine.publish.capacity import NoRoom
from ppmq.storage.memory import MemoryStore
from tests.engine.harness import EngineHarness, HandClock, one_queue
from tests.rig import payloads


def drops(b):
    return b.topic()["subscribers"]["s"]["drops"]


def test_a_full_queue_refuses_a_whole_frame_until_an_ack_makes_room(harness):
    b = harness(MaxQueued=3)
    b.publish("a", "b")
    assert b.admin.ask(topic="t", messages=[{"Payload": "c"}, {"Payload": "d"}])["code"] == "queue_full"
    worker = b.connect().subscribe()
    worker.ack(worker.take()[:1])
    assert b.publish("c", "d")["offsets"] == [3, 4]


def test_a_full_queue_takes_a_replacement(harness):
    b = harness(MaxQueued=1, Dedupe=True)
    b.publish({"Key": "k", "Payload": "old"})
    b.publish({"Key": "k", "Payload": "new"})
    assert b.counts() == {"ready": 1, "replaced": 1}


def test_drop_gives_up_the_oldest_of_the_least_urgent_and_tells_watchers(harness):
    b = harness(MaxQueued=3, WhenFull="drop", Priorities=2)
    watcher = b.connect()
    watcher.ok(command="WATCH", topic="$drops")
    b.publish("urgent", {"Payload": "old", "Priority": 1}, {"Payload": "young", "Priority": 1}, "new")
    assert payloads(b.connect().subscribe().drain()) == ["urgent", "new", "young"]
    told = {"topic": "t", "subscriber": "s", "reason": "queue_full", "offsets": [2]}
    assert (drops(b), list(map(json.decode, payloads(watcher.take())))) == ({"queue_full": 1}, [told])


def test_drop_gives_up_the_new_one_if_all_others_are_in_flight(harness):
    b = harness(MaxQueued=2, WhenFull="drop")
    b.publish("a", "b")
    b.connect().subscribe()
    b.publish("new")
    b.restart()
    assert payloads(b.connect().subscribe().drain()) == ["a", "b"]


def test_drop_first_gives_up_what_has_expired_in_flight_or_waiting(harness, clock):
    b = harness({"BatchSize": 1}, MaxQueued=3, WhenFull="drop", Expire=True)
    brief = {"Payload": "brief", "Expires": b.instant(10)}
    b.publish(brief, "old", brief)
    worker = b.connect().subscribe()
    worker.take()
    clock.tick(11)
    b.publish("new", "newer")
    assert payloads(worker.drain()) == ["old", "new", "newer"]
    assert b.counts() == {"acked": 3, "expired": 2}


def test_a_large_purge_runs_in_slices_and_spares_what_is_in_flight_or_new(harness):
    b = harness()
    for _ in range(10):
        b.publish(*["x"] * 1000)
    b.connect().subscribe()
    purging = b.admin.tell(id=1, command="PURGE", topic="t", subscriber="s")
    assert b.engine.resume(purging) is None
    b.publish("new")
    while (reply := b.engine.resume(purging)) is None:
        b.turn()
    assert (reply["count"], b.counts()) == (9950, {"in_flight": 50, "ready": 1, "dropped": 9950})


def read(b, offset):
    return b.admin.ask(command="READ", topic="t", since={"offset": offset})


def test_a_cursor_holds_every_message_as_published_until_it_advances(harness):
    b = harness(Dedupe=True)
    b.admin.ok(command="DECLARE", topic="t", cursor="etl")
    b.publish({"Key": "k", "Payload": "old"}, {"Key": "k", "Payload": "new"})
    b.connect().subscribe().drain()
    b.restart()
    assert payloads(read(b, 0)["messages"]) == ["old", "new"]
    assert b.topic()["cursors"]["etl"]["lag"] == 2
    b.admin.ok(command="ADVANCE", topic="t", cursor="etl", offset=2)
    assert (read(b, 0)["code"], b.topic()["bytes"]) == ("position_lost", 0)


def test_a_cursor_that_lets_go_of_much_frees_it_all_despite_a_kill(harness):
    b = harness()
    b.admin.ok(command="DECLARE", topic="t", cursor="etl")
    b.publish(*["x"] * 12_000)
    b.admin.ok(command="PURGE", topic="t", subscriber="s")
    b.admin.tell(id=1, command="ADVANCE", topic="t", cursor="etl", offset=12_000)
    b.turn()
    assert b.engine.state.catalog.topics["t"].log.state.size_bytes
    b.restart()
    assert b.topic()["bytes"] == 0


def test_max_bytes_refuses_and_names_the_cursor_that_holds_the_log(harness):
    b = harness(MaxBytes="10KiB")
    b.admin.ok(command="DECLARE", topic="t", cursor="etl")
    worker = b.connect().subscribe()
    while (reply := b.admin.ask(topic="t", messages=[{"Payload": "x" * 1000}]))["ok"]:
        worker.drain()
    assert (reply["code"], "cursor 'etl'" in reply["message"]) == ("queue_full", True)


def test_max_bytes_with_drop_overtakes_a_cursor_which_then_has_lost_its_place(harness):
    b = harness(MaxBytes="10KiB", WhenFull="drop")
    b.admin.ok(command="DECLARE", topic="t", cursor="etl")
    for _ in range(30):
        b.publish("x" * 1000)
    lost = b.topic()["cursors"]["etl"]["lost"]
    assert b.topic()["bytes"] <= 10 * 1024
    assert (read(b, 0)["code"], drops(b)) == ("position_lost", {"max_bytes": lost})
    assert len(read(b, lost)["messages"]) == 30 - lost > 0


def test_a_purge_by_keys_passes_over_what_has_ended_between_its_slices(harness):
    b = harness(Dedupe=True)
    names = list("abcdef")
    b.publish(*({"Key": name, "Payload": "x" * 600_000} for name in names))
    purging = b.admin.tell(id=1, command="PURGE", topic="t", subscriber="s", keys=names)
    assert b.engine.resume(purging) is None
    assert b.admin.ok(command="PURGE", topic="t", subscriber="s")["count"] == 4
    assert (b.engine.resume(purging), b.counts()) == ({"count": 2}, {"dropped": 6})


def test_a_message_that_could_never_fit_max_bytes_is_too_large(harness):
    assert (
        harness(MaxBytes="1KiB").admin.ask(topic="t", messages=[{"Payload": "x" * 2000}])["code"]
        == "too_large"
    )


def on_a_full_disk():
    b = EngineHarness(one_queue(subscriber={"BatchSize": 1}), MemoryStore(100_000), HandClock())
    while b.admin.ask(topic="t", messages=[{"Payload": "x" * 100}])["ok"]:
        pass
    return b


def test_on_a_full_disk_acks_carry_their_publishes_through_or_else_come_again():
    b = on_a_full_disk()
    worker = b.connect().subscribe()
    worker.tell(acks=[worker.take()[0]["Offset"]], messages=[{"Payload": "y" * 10_000}], **worker.queue)
    assert (worker.take()[0]["Offset"], b.counts()["acked"]) == (2, 1)
    with pytest.raises(NoRoom):
        worker.tell(acks=[2], messages=[{"Payload": "y" * 600_000}], **worker.queue)
    b.clock.tick(31)
    assert worker.take()[0]["Offset"] == 2


@pytest.mark.parametrize(
    "frame",
    [
        {"command": "COMMIT", "parts": [], "producer": "p" * 1000, "sequence": 1},
        {"command": "PREPARE", "topic": "t", "group": "g" * 1000},
    ],
)
def test_a_full_disk_takes_no_new_producer_or_transaction(frame):
    assert on_a_full_disk().admin.ask(transaction="x", **frame)["code"] == "disk_full"
