"""No turn does work that grows with the product of messages and queues. The rest waits for later turns."""

import pytest
from msgspec import structs

from ppmq.backup.verifying import verify
from ppmq.config.options import subscriber_options
from ppmq.config.settings import Binding
from ppmq.engine.core import effort
from ppmq.engine.core.host import ConfigReload
from ppmq.engine.publish import capacity
from ppmq.storage.memory import MemoryStore
from tests.engine.harness import EngineHarness, HandClock, one_queue
from tests.rig import payloads

NAMES = [f"s{number}" for number in range(30)]
TURN_KEYS = 8 * effort.TURN // effort.TIMED_MESSAGE  # A timed message writes two keys, in a few phases.


class MeasuredStore(MemoryStore):
    """It records the most keys and bytes that one commit wrote, and the most bytes read between two."""

    most_keys = most_bytes = most_read_bytes = _read_bytes = 0

    def get(self, key):
        value = super().get(key)
        self._read_bytes += len(value or b"")
        self.most_read_bytes = max(self.most_read_bytes, self._read_bytes)
        return value

    def write(self, batch, during_sync=None):
        self.most_keys, self._read_bytes = max(self.most_keys, len(batch)), 0
        self.most_bytes = max(self.most_bytes, sum(len(k) + len(v or b"") for k, v in batch.items()))
        super().write(batch, during_sync)


def start(subscriber=None, names=("s",), **topic):
    settings = one_queue(topic)
    settings = structs.replace(
        settings,
        subscribers=tuple(subscriber_options(name, subscriber or {}) for name in names),
        topics=(structs.replace(settings.topics[0], subscribers=tuple(map(Binding, names))),),
    )
    return EngineHarness(settings, MeasuredStore(), HandClock())


def numbered(count, first=0, **fields):
    return [{"Key": f"k{n}", "Payload": str(n), **fields} for n in range(first, first + count)]


@pytest.mark.parametrize(
    ("topic", "fields"),
    [({"Expire": True}, {"Expires": "2200-01-01T00:00:00Z"}), ({"Dedupe": True}, {}), ({}, {"Delay": "1s"})],
    ids=["expiry", "dedupe", "delay"],
)
def test_a_wide_fan_out_takes_several_turns_and_its_publisher_waits_for_them(topic, fields):
    b = start(names=NAMES, **topic)
    running = b.admin.tell(id=1, topic="t", messages=numbered(400, **fields))
    while (reply := b.engine.resume(running)) is None:
        b.turn()
    assert reply["offsets"] == list(range(1, 401))
    assert {queue.store.size() for queue in b.engine.state.catalog.topics["t"].queues.values()} == {400}
    assert b.store.most_keys < TURN_KEYS


def test_a_fan_out_over_many_priorities_takes_several_turns():
    b = start(names=NAMES, Priorities=256)
    b.publish(*({"Payload": "x", "Priority": priority} for priority in range(256)))
    assert b.counts(subscriber=NAMES[-1]) == {"ready": 256}
    assert b.store.most_keys < 2 * effort.TURN // effort.QUEUE_PAGE


def test_a_fan_out_of_long_dedupe_keys_takes_several_turns():
    b = start(names=NAMES, Dedupe=True)
    b.publish(*({"Key": f"{n}".ljust(4000, "k"), "Payload": "x"} for n in range(50)))
    assert b.counts(subscriber=NAMES[-1]) == {"ready": 50}
    assert b.store.most_bytes < 1 << 20


@pytest.mark.parametrize("turns", [1, 2, 5])
def test_a_fan_out_that_a_kill_interrupts_reaches_every_queue_once_and_in_order(turns):
    b = start(names=NAMES, Dedupe=True)
    b.admin.tell(topic="t", messages=numbered(400))
    b.admin.tell(topic="t", messages=[{"Key": "k0", "Payload": "newer"}, *numbered(1, 400)])
    for _ in range(turns):
        b.turn()
    assert b.engine.state.catalog.topics["t"].is_behind()
    assert verify(b.store).findings == []
    b.restart()
    for name in (NAMES[0], NAMES[-1]):
        assert payloads(b.connect().subscribe("t", name).drain()) == ["newer", *map(str, range(1, 401))]
    assert {b.topic()["subscribers"][name]["enqueued"] for name in NAMES} == {402}
    assert verify(b.store).findings == []


def test_a_fan_out_that_a_kill_interrupts_keeps_its_routes_though_the_config_is_edited():
    b = start(names=NAMES, Dedupe=True)
    b.admin.tell(topic="t", messages=numbered(400))
    b.turn()
    assert b.engine.state.catalog.topics["t"].is_behind()
    b.settings = start(names=[*NAMES[:-1], "new"], Dedupe=True).settings
    b.restart()
    ready = {name: queue["ready"] for name, queue in b.topic()["subscribers"].items()}
    assert ready == dict.fromkeys(NAMES, 400) | {"new": 0}
    assert verify(b.store).findings == []


def test_a_fan_out_that_the_start_finishes_keeps_each_subscribers_delay():
    b = start({"Delay": "1h"}, NAMES)
    b.admin.tell(topic="t", messages=numbered(400))
    b.turn()
    assert b.engine.state.catalog.topics["t"].is_behind()
    b.settings = start({"Delay": "1h"}, [*NAMES, "new"]).settings
    b.restart()
    assert {b.topic()["subscribers"][name]["delayed"] for name in NAMES} == {400}


def test_max_queued_counts_the_messages_that_the_queues_have_yet_to_get():
    b = start(names=NAMES, Dedupe=True, MaxQueued=500)
    b.admin.tell(topic="t", messages=numbered(400))
    assert b.admin.ask(topic="t", messages=numbered(101, 400))["code"] == "queue_full"


def test_a_topic_that_is_deleted_during_its_fan_out_answers_its_publisher():
    b = declared_wide()
    running = b.admin.tell(id=1, topic="wide", messages=numbered(400, Delay="1s"))
    assert b.engine.resume(running) is None
    b.admin.ok(command="DELETE", topic="wide")
    assert len(b.engine.resume(running)["offsets"]) == 400
    assert verify(b.store).findings == []


@pytest.mark.parametrize("limit", [{"MaxQueued": 1000}, {"MaxBytes": "64KiB"}], ids=str)
@pytest.mark.parametrize("dedupe", [False, True])
def test_every_queue_of_a_wide_topic_drops_its_oldest_at_a_limit(limit, dedupe):
    b = start(names=NAMES, WhenFull="drop", Dedupe=dedupe, **limit)
    for first in range(0, 2500, 500):
        b.publish(*numbered(500, first))
    kept = payloads(b.connect().subscribe("t", NAMES[-1]).drain())
    assert kept == list(map(str, range(2500 - len(kept), 2500)))
    assert len(kept) == 1000 if "MaxQueued" in limit else 0 < b.topic()["bytes"] <= 64 << 10
    assert b.counts("t", NAMES[0]) == {"ready": len(kept), "dropped": 2500 - len(kept)}
    assert b.store.most_keys < 2 * TURN_KEYS
    assert verify(b.store).findings == []


@pytest.mark.parametrize("how", ["dies", "falls silent", "nacks"])
def test_what_a_worker_held_comes_back_over_several_turns(how):
    b = start({"BatchSize": 500, "MaxInFlight": 10_000}, AckRetry="1m", RetryDelays=["1h"])
    b.publish(*["x"] * 10_000)
    worker = b.connect().subscribe()
    held = worker.take()
    if how == "dies":
        worker.die()
    elif how == "nacks":
        assert worker.nack(held)["count"] == 10_000
    else:
        b.clock.tick(61)
        b.settle()
    assert b.counts() == {"delayed": 10_000}
    assert b.store.most_keys < TURN_KEYS


def test_an_ack_still_counts_while_its_message_waits_to_be_taken_back():
    b = start({"BatchSize": 500, "MaxInFlight": 5000}, RetryDelays=["1h"])
    b.publish(*["x"] * 5000)
    worker = b.connect().subscribe()
    held = worker.take()
    b.engine.disconnect(worker.client, "it died")
    b.admin.ok(acks=[message["Offset"] for message in held[-501:]], **worker.queue)
    assert b.counts() == {"delayed": 4499, "acked": 501}
    assert verify(b.store).findings == []


def test_timers_keep_up_with_a_publisher_that_fills_every_turn():
    b = start()
    for _ in range(20):
        b.admin.tell(topic="t", messages=numbered(800, Delay="10ms"))
        b.turn()
        b.clock.tick(0.02)
    assert b.engine.state.catalog.queues_of("s")[0].store.ready_count() >= 18 * 800


@pytest.mark.parametrize("holder", ["queue", "history", "cursor"])
def test_large_messages_are_freed_a_few_in_a_turn(holder, monkeypatch):
    monkeypatch.setattr(effort, "BYTES_A_UNIT", 10)  # So these count like messages of 10 MB.
    history = {"History": {"TTL": "1m"}} if holder == "history" else {}
    b = start(names=["s"] * (holder == "queue"), Expire=True, **history)
    if holder == "cursor":
        b.admin.ok(command="DECLARE", topic="t", cursor="c")
    for _ in range(100):
        b.publish({"Payload": "x" * 100_000, "Expires": b.instant(60)})
    b.restart()
    b.clock.tick(61)
    if holder == "cursor":
        b.admin.ok(command="ADVANCE", topic="t", cursor="c", offset=100)
    b.settle()
    assert b.topic()["bytes"] == 0
    assert b.store.most_read_bytes < 25 * 100_000


def test_a_worker_without_room_is_not_asked_again_until_it_has_some():
    b = start({"BatchSize": 1, "MaxInFlight": 5})
    stalled, asked = b.connect().subscribe(), []
    stalled.has_room = stalled.is_clear = lambda: asked.append(1) or not stalled.stalled
    stalled.stalled = True
    for _ in range(10):
        b.publish("x")
    assert len(asked) == 2
    stalled.read_on()
    assert len(stalled.take()) == 5


def declared_wide():
    b = start()
    for name in NAMES:
        b.admin.ok(command="DECLARE", topic="wide", subscriber=name)
    return b


def confirmed_early():
    """Return an engine that has confirmed a resend of 400 messages, which most of its queues still lack."""
    b, frame = declared_wide(), {"topic": "wide", "messages": numbered(400, Delay="1s"), "receipt": "r"}
    b.connect().tell(id=1, **frame)
    assert b.engine.resume(b.admin.tell(id=1, **frame))["offsets"]
    b.turn()
    assert b.engine.state.catalog.topics["wide"].is_behind()
    return b


def test_a_commit_waits_for_its_fan_out():
    b = declared_wide()
    b.admin.ok(command="PREPARE", transaction="x", topic="wide", messages=numbered(400, Delay="1s"))
    running = b.admin.tell(id=1, command="COMMIT", transaction="x")
    while b.engine.resume(running) is None:
        b.turn()
    assert {queue.store.size() for queue in b.engine.state.catalog.topics["wide"].queues.values()} == {400}


@pytest.mark.parametrize(
    ("command", "name", "counts"),
    [
        ("UNBIND", NAMES[-1], {"delayed": 400}),
        ("PURGE", NAMES[-1], {"dropped": 400}),
        ("BIND", "s", {}),
        ("DECLARE", "s", {}),
    ],
)
def test_a_command_takes_effect_after_the_messages_that_were_confirmed_before_it(command, name, counts):
    b = confirmed_early()
    b.admin.ok(command=command, topic="wide", subscriber=name)
    assert b.counts("wide", name) == counts


def test_peek_and_why_find_a_confirmed_message():
    fields = {"topic": "wide", "subscriber": NAMES[-1], "keys": [400]}
    assert len(confirmed_early().admin.ok(command="PEEK", **fields)["messages"]) == 1
    assert confirmed_early().admin.ok(command="WHY", **fields)["subscribers"][NAMES[-1]]["messages"]


def test_a_first_binding_leaves_the_rest_of_a_publish_in_the_holding_queue():
    b = EngineHarness(one_queue(auto_create=True), MemoryStore(), HandClock())
    b.connect().tell(topic="new", messages=numbered(3000, Delay="1s", RouteKey="b"))
    b.turn()
    b.admin.ok(command="BIND", topic="new", subscriber="s", route="a")
    b.admin.ok(command="BIND", topic="new", subscriber="s", route="b")
    assert b.counts("new") == {"delayed": 3000}


def test_a_subscriber_that_a_reload_removes_keeps_what_was_published_before():
    b = start(names=NAMES)
    edited = start(names=NAMES[:-1]).settings
    b.begin_reload, b.poll_reload = lambda: None, lambda: ConfigReload(edited, [], [], [], list)
    b.connect().tell(topic="t", messages=numbered(400, Delay="1s"))
    b.admin.ok(command="RELOAD")
    assert b.counts("t", NAMES[-1]) == {"delayed": 400}


def test_max_queued_refuses_nothing_that_fits_once_the_queues_have_caught_up():
    b = start(names=NAMES, Dedupe=True, MaxQueued=500)
    b.connect().tell(topic="t", messages=numbered(400))
    b.turn()
    assert b.publish(*numbered(100, 400))["offsets"] == list(range(401, 501))
    assert b.counts("t", NAMES[0]) == b.counts("t", NAMES[-1]) == {"ready": 500}


def test_plain_messages_push_groups_out_of_a_full_queue_over_several_turns():
    b = start(MaxQueued=10_000, WhenFull="drop")
    b.publish(*({"Payload": "old", "OrderKey": f"g{number % 100}"} for number in range(10_000)))
    b.store.most_keys = 0
    b.publish(*["new" + "x" * 100] * 10_000)
    assert b.counts() == {"ready": 10_000, "dropped": 10_000}
    assert b.store.most_keys < TURN_KEYS


def full_deduped_queues():
    b = start(names=NAMES, Dedupe=True, MaxQueued=400, WhenFull="reject")
    b.publish(*numbered(400))
    return b


def test_the_check_for_room_in_many_full_queues_takes_several_turns_and_looks_at_each_once(monkeypatch):
    b, turns, growth = full_deduped_queues(), [0], capacity._growth

    def counted(*args):
        turns[-1] += 1
        return growth(*args)

    monkeypatch.setattr(capacity, "_growth", counted)
    running = b.admin.tell(id=1, topic="t", messages=numbered(400))
    while turns.append(0) or (reply := b.engine.resume(running)) is None:
        b.turn()
    assert (reply["offsets"][0], sum(turns)) == (401, len(NAMES))
    assert max(turns) <= 1 + effort.TURN // (400 * effort.KEYED_MESSAGE)


def test_a_check_for_room_that_was_given_up_does_not_vouch_for_another_batch():
    b = full_deduped_queues()
    b.admin.tell(id=1, topic="t", messages=numbered(400))
    refusal = b.admin.ask(topic="t", messages=numbered(400, 1))
    assert (refusal["code"], "'s0'" in refusal["message"]) == ("queue_full", True)


def test_a_batch_is_not_refused_for_keys_that_another_has_stored_during_its_check():
    b = start(names=NAMES, Dedupe=True, MaxQueued=500, WhenFull="reject")
    b.publish(*numbered(200))
    running = b.connect().tell(id=1, topic="t", messages=numbered(450))
    b.publish(*numbered(450))
    while (reply := b.engine.resume(running)) is None:
        b.turn()
    assert (len(reply["offsets"]), b.counts(subscriber="s0")["ready"]) == (450, 450)


def test_a_schedules_tick_is_published_though_its_check_for_room_is_long(monkeypatch):
    b = start(names=NAMES, Dedupe=True, MaxQueued=1, WhenFull="reject")
    b.publish(*numbered(1))
    b.admin.ok(command="DECLARE", schedule="x", topic="t", options={"Cron": "* * * * * *", "Key": "k0"})
    monkeypatch.setattr(effort, "TURN", 100)
    b.clock.tick(1)
    b.settle()
    assert b.topic()["offset"] == 2
