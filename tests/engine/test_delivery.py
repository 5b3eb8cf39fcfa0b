"""Order, windows and acks."""

import pytest
from msgspec import structs

from ppmq.config.options import subscriber_options
from ppmq.config.settings import Binding
from ppmq.engine.core import keys
from ppmq.engine.core.bitmaps import PAGE
from ppmq.protocol.limits import Limits
from ppmq.storage.interface import StoreUnusable
from tests.rig import keyed, payloads


def test_messages_come_by_priority_and_then_in_publish_order(harness):
    b = harness(Priorities=3)
    b.publish(*({"Payload": f"{p}{n}", "Priority": p} for n in "ab" for p in (2, 0, 1)))
    b.restart()
    assert payloads(b.connect().subscribe().drain()) == ["0a", "0b", "1a", "1b", "2a", "2b"]


def test_a_redelivery_comes_first_in_its_priority_but_after_a_more_urgent_one(harness):
    b = harness({"BatchSize": 2}, Priorities=2)
    b.publish(*({"Payload": name, "Priority": 1} for name in "abc"))
    worker = b.connect().subscribe()
    first, second = worker.take()
    b.publish("urgent")
    worker.nack([second])
    worker.ack([first])
    assert payloads(worker.drain()) == ["urgent", "b", "c"]


def test_without_max_in_flight_the_next_batch_waits_for_the_whole_of_the_last(harness):
    b = harness({"BatchSize": 2})
    b.publish(*"abcd")
    worker = b.connect().subscribe()
    first, second = worker.take()
    worker.ack([second])
    assert worker.take() == []
    worker.ack([first])
    assert payloads(worker.take()) == ["c", "d"]


def test_workers_share_a_queue_and_each_has_its_own_window(harness):
    b = harness({"BatchSize": 2, "MaxInFlight": 4})
    one, two = b.connect().subscribe(), b.connect().subscribe(max_in_flight=3)
    b.publish(*"abcdefghij")
    first, second = one.take(), two.take()
    assert (len(first), len(second)) == (4, 3)
    assert sorted(payloads(first + second)) == list("abcdefg")
    assert b.counts() == {"in_flight": 7, "ready": 3}


def test_a_worker_that_does_not_read_is_passed_over(harness):
    b = harness({"BatchSize": 1, "MaxInFlight": 10})
    stuck, lively = b.connect().subscribe(), b.connect().subscribe(max_in_flight=2)
    stuck.stalled = True
    b.publish(*"abc")
    assert (stuck.take(), payloads(lively.take())) == ([], ["a", "b"])
    stuck.read_on()
    assert payloads(stuck.take()) == ["c"]


def test_repeated_and_unknown_acks_are_harmless(harness):
    b = harness({"BatchSize": 1})
    b.publish("a", "b", "c")
    worker = b.connect().subscribe()
    key = worker.take()[0]["Key"]
    worker.ok(acks=[key, key, 1, 3, 99, -1, "nothing", ""], **worker.queue)
    worker.ok(acks=[key, 1], **worker.queue)
    assert b.counts() == {"acked": 1, "in_flight": 1, "ready": 1}


def test_an_ack_for_another_epoch_settles_nothing(harness):
    b = harness()
    b.publish("a")
    worker = b.connect().subscribe()
    worker.ok(acks=[1], epoch="other", **worker.queue)
    assert b.counts() == {"in_flight": 1}


def test_acks_out_of_order_across_pages_survive_a_restart(harness):
    count = 2 * PAGE + 100
    b = harness({"BatchSize": 700, "MaxInFlight": count})
    b.publish(*map(str, range(count)))
    worker = b.connect().subscribe()
    worker.ack([message for message in worker.take() if int(message["Payload"]) % 7][::-1])
    b.restart()
    left = b.connect().subscribe().drain()
    assert payloads(left) == [str(number) for number in range(0, count, 7)]
    assert not any("Attempt" in message for message in left)
    assert b.topic()["bytes"] == 0


def test_an_unconfirmed_ack_is_stored_within_a_second(harness, clock):
    b = harness()
    b.publish("a")
    worker = b.connect().subscribe()
    worker.tell(acks=[1], **worker.queue)
    b.settle()
    assert b.engine.sleep_ns() < 10**9
    clock.tick(1)
    b.settle()
    b.restart()
    assert b.counts() == {"acked": 1}


def test_a_frame_with_one_bad_message_changes_nothing(harness):
    b = harness()
    b.publish("a")
    worker = b.connect().subscribe()
    before = b.stored()
    reply = worker.ask(acks=[1], messages=[{"Payload": "b"}, {"Payload": "c", "Priority": 1}], **worker.queue)
    assert (reply["code"], "messages[1].Priority" in reply["message"]) == ("invalid", True)
    assert (b.counts(), b.stored()) == ({"in_flight": 1}, before)


def test_without_dedupe_keys_are_made_and_never_repeat(harness):
    b = harness()
    b.publish(keyed("k", "a"), keyed("k", "b"))
    b.restart()
    b.publish(keyed("k", "c"))
    messages = b.connect().subscribe().drain()
    assert [message["GivenKey"] for message in messages] == ["k"] * 3
    assert len({message["Key"] for message in messages}) == 3


def test_ten_subscribers_share_one_copy_which_goes_with_the_last_ack(harness):
    b, names = harness(), [f"s{number}" for number in range(10)]
    topic = structs.replace(b.settings.topics[0], subscribers=tuple(map(Binding, names)))
    subscribers = tuple(subscriber_options(name, {}) for name in names)
    b.settings = structs.replace(b.settings, subscribers=subscribers, topics=(topic,))
    b.restart()
    b.publish("a rare payload")
    for name in names:
        assert sum(value.count(b"a rare payload") for value in b.stored().values()) == 1
        assert payloads(b.connect().subscribe(subscriber=name).drain()) == ["a rare payload"]
    assert not any(b"a rare payload" in value for value in b.stored().values())


@pytest.mark.parametrize("dedupe", [False, True])
@pytest.mark.parametrize(("left", "share"), [(1, 0.05), (25, 0.4)])
def test_a_few_old_messages_do_not_pin_their_neighbours(harness, clock, dedupe, left, share):
    b = harness({"BatchSize": 100}, Dedupe=dedupe)
    b.publish(*(keyed(str(number), "x" * 200) for number in range(100)))
    worker, whole_bytes = b.connect().subscribe(), b.topic()["bytes"]
    taken = worker.take()
    worker.ack(taken[left:])
    clock.tick(2)
    b.settle()
    assert b.topic()["bytes"] < share * whole_bytes
    b.restart()
    assert b.connect().subscribe().drain() == taken[:left]


def test_a_record_of_short_payloads_shrinks_with_what_is_let_go(harness, clock):
    b = harness({"BatchSize": 1000})
    b.publish(*(f"{number:08}" for number in range(1000)))
    worker, whole_bytes = b.connect().subscribe(), b.topic()["bytes"]
    taken = worker.take()
    worker.ack([message for number, message in enumerate(taken) if number % 5])
    clock.tick(2)
    b.settle()
    assert b.topic()["bytes"] < 0.3 * whole_bytes
    b.restart()
    assert b.connect().subscribe().drain() == taken[::5]


def test_a_connection_to_all_topics_takes_from_each_in_turn(harness):
    b = harness({"BatchSize": 1, "MaxInFlight": 100})
    b.admin.ok(command="DECLARE", topic="quiet", subscriber="s")
    b.publish(*["busy"] * 50)
    b.publish("quiet", "quiet", topic="quiet")
    assert payloads(b.connect().subscribe(topic=None).take()[:4]).count("quiet") == 2


def test_a_paused_queue_stays_paused_over_a_restart(harness):
    b = harness()
    b.engine.state.catalog.queues_of("s")[0].pause(True)
    b.publish("a")
    b.restart()
    worker = b.connect().subscribe()
    assert worker.take() == []
    b.engine.state.catalog.queues_of("s")[0].pause(False)
    assert payloads(worker.take()) == ["a"]


def test_a_store_of_a_newer_format_is_refused_untouched(harness):
    b = harness()
    b.store.write({keys.FORMAT: bytes([keys.FORMAT_VERSION + 1])})
    before = b.stored()
    with pytest.raises(StoreUnusable, match="upgrade"):
        b.restart()
    assert b.stored() == before


def test_a_connection_gets_no_larger_window_than_the_limit(harness):
    b = harness(settings={"limits": Limits(in_flight=3)})
    b.publish(*"abcde")
    assert len(b.connect().subscribe(max_in_flight=10**9).take()) == 3
