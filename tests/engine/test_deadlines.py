"""Expiry, delays and ack timeouts."""

import pytest

from tests.engine.harness import EngineHarness, HandClock, one_queue
from tests.rig import payloads

DAY_S = 86_400


def test_a_waiting_message_expires_with_no_subscriber_there(harness, clock):
    b = harness(Expire=True)
    b.publish({"Payload": "brief", "Expires": b.instant(10)}, "lasting")
    b.restart()
    clock.tick(9)
    assert b.counts() == {"ready": 2}
    clock.tick(2)
    b.settle()
    assert b.counts() == {"ready": 1, "expired": 1}
    assert payloads(b.connect().subscribe().drain()) == ["lasting"]


def test_a_message_that_has_expired_on_arrival_is_never_delivered(harness):
    b = harness(Expire=True)
    worker = b.connect().subscribe()
    b.publish({"Payload": "late", "Expires": b.instant(-1)})
    assert (worker.take(), b.counts()) == ([], {"expired": 1})


def test_without_expire_the_time_is_passed_on_and_ignored(harness):
    b = harness()
    b.publish({"Payload": "late", "Expires": "2001-02-03T04:05:06.123456789+01:00"})
    assert b.connect().subscribe().take()[0]["Expires"] == "2001-02-03T04:05:06.123456789+01:00"


def test_a_message_that_expires_in_flight_frees_its_slot(harness, clock):
    b = harness({"BatchSize": 1}, Expire=True)
    b.publish({"Payload": "brief", "Expires": b.instant(10)}, "next")
    worker = b.connect().subscribe()
    assert payloads(worker.take()) == ["brief"]
    clock.tick(11)
    assert payloads(worker.take()) == ["next"]


def test_what_is_not_acked_in_time_is_sent_again(harness, clock):
    b = harness(AckRetry="5m")
    b.publish("acked", "forgotten")
    worker = b.connect().subscribe()
    worker.ack(worker.take()[:1])
    clock.tick(299)
    assert worker.take() == []
    clock.tick(2)
    assert [(message["Payload"], message["Attempt"]) for message in worker.take()] == [("forgotten", 2)]


def test_without_ack_retry_nothing_is_sent_again(harness, clock):
    b = harness()
    b.publish("a")
    worker = b.connect().subscribe()
    worker.take()
    clock.tick(365 * DAY_S)
    assert (worker.take(), b.engine.sleep_ns()) == ([], None)


def test_extend_restarts_the_timer_of_the_named_messages_alone(harness, clock):
    b = harness({"MaxInFlight": 10}, AckRetry="10s")
    b.publish("slow", "forgotten")
    worker = b.connect().subscribe()
    worker.take()
    clock.tick(9)
    assert worker.command("EXTEND", keys=[1], delay="1m")["count"] == 1
    clock.tick(2)
    assert payloads(worker.drain()) == ["forgotten"]
    clock.tick(59)
    assert payloads(worker.take()) == ["slow"]


@pytest.mark.parametrize("jump_s", [DAY_S, -DAY_S])
def test_setting_the_system_clock_neither_fires_nor_stalls_an_ack_timeout(store, jump_s):
    clock = HandClock()
    b = EngineHarness(one_queue({"AckRetry": "10s"}), store, clock)
    b.publish("a")
    worker = b.connect().subscribe()
    worker.take()
    clock.wall_ns += jump_s * 10**9
    clock.tick(9)
    assert worker.take() == []
    clock.tick(2)
    assert payloads(worker.take()) == ["a"]


def test_a_delay_keeps_its_due_time_over_a_restart(harness, clock):
    b = harness()
    b.publish({"Payload": "later", "Delay": "1h"}, {"Payload": "soon", "Delay": "1m"})
    clock.tick(59)
    b.restart()
    worker = b.connect().subscribe()
    assert (worker.take(), b.counts()) == ([], {"delayed": 2})
    clock.tick(2)
    assert payloads(worker.drain()) == ["soon"]
    clock.tick(3540)
    assert payloads(worker.drain()) == ["later"]


def test_the_delay_of_a_message_overrides_the_subscribers(harness, clock):
    b = harness({"Delay": "1m"})
    b.publish("default", {"Payload": "now", "Delay": "0s"})
    worker = b.connect().subscribe()
    assert payloads(worker.drain()) == ["now"]
    clock.tick(61)
    assert payloads(worker.drain()) == ["default"]


def test_many_timers_that_are_due_at_once_ring_in_slices(harness, clock):
    b = harness({"BatchSize": 500})
    b.publish(*({"Payload": str(number), "Delay": "1s"} for number in range(2000)))
    clock.tick(2)
    b.turn()
    assert 0 < b.engine.state.catalog.queues_of("s")[0].store.ready_count() < 2000
    b.settle()
    assert payloads(b.connect().subscribe().drain()) == list(map(str, range(2000)))


def test_a_delayed_message_may_expire_before_it_is_due(harness, clock):
    b = harness(Expire=True)
    b.publish({"Payload": "a", "Delay": "1h", "Expires": b.instant(10)})
    clock.tick(11)
    b.settle()
    assert b.counts() == {"expired": 1}


def test_a_newer_version_keeps_the_earlier_due_time(harness, clock):
    b = harness(Dedupe=True)
    b.publish({"Key": "k", "Payload": "old", "Delay": "1m"})
    b.publish({"Key": "k", "Payload": "new", "Delay": "1h"})
    clock.tick(61)
    assert payloads(b.connect().subscribe().drain()) == ["new"]


def test_a_version_that_has_expired_on_arrival_still_replaces_the_older(harness):
    b = harness(Dedupe=True, Expire=True)
    b.publish({"Key": "k", "Payload": "ban"}, {"Key": "k", "Payload": "over", "Expires": b.instant(-1)})
    assert (b.counts(), b.topic()["bytes"]) == ({"replaced": 1, "expired": 1}, 0)
    b.publish({"Key": "k", "Payload": "again"})
    assert payloads(b.connect().subscribe().drain()) == ["again"]
