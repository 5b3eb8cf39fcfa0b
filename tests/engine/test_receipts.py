"""Receipts: how long they last, and what they cost."""

import pytest
from msgspec import structs

from ppmq.engine.core import keys
from ppmq.engine.publish import receipts
from ppmq.storage.memory import MemoryStore
from tests.engine.harness import EngineHarness, HandClock, one_queue


class CountingStore(MemoryStore):
    reads = 0

    def get(self, key):
        self.reads += key.startswith(keys.RECEIPTS)
        return super().get(key)


def start():
    return EngineHarness(one_queue({"IdempotencyTTL": "5m"}), CountingStore(), HandClock())


def stored(b):
    return len(b.store.scan(keys.RECEIPTS, keys.end(keys.RECEIPTS), 10_000))


def test_new_receipts_are_seldom_looked_up_also_after_a_restart():
    b = start()
    for number in range(200):
        b.publish("x", receipt=str(number))
        if number == 100:
            b.restart()
    assert b.store.reads < 10
    assert b.publish("x", receipt="7")["offsets"] == [8]


def test_a_resend_is_known_while_the_first_sweep_has_yet_to_reach_its_receipt(monkeypatch):
    monkeypatch.setattr(receipts, "_SWEEP_KEYS", 2)
    b = start()
    for name in "bcdefgh":
        b.publish("x", receipt=name)
    monkeypatch.setattr(b, "settle", b.turn)
    b.restart()
    assert b.publish("x", receipt="h")["duplicates"] == [0]
    b.publish("x", receipt="a")  # The sweep has passed its place.
    monkeypatch.undo()
    b.settle()
    assert b.publish("x", receipt="a")["duplicates"] == [0]


def test_each_sweep_deletes_only_the_receipts_that_have_expired():
    b = start()
    for name in "abc":
        b.publish("x", receipt=name)
        b.clock.tick(120)
    for left in (2, 1, 0):
        b.settle()
        assert stored(b) == left
        b.clock.tick(120)
    assert b.engine.sleep_ns() is None


@pytest.mark.parametrize(("message", "fields"), [({}, {"receipt": "r"}), ({"IdempotencyKey": "i"}, {})])
def test_a_resend_that_revives_an_orphaned_topic_is_stored_once(message, fields):
    b = EngineHarness(one_queue(auto_create=True), clock=HandClock())
    b.publish({"Payload": "x", **message}, **fields)
    b.settings = structs.replace(b.settings, topics=())
    b.restart()
    resent = b.publish({"Payload": "x", **message}, **fields)
    assert (resent["offsets"], resent["duplicates"]) == ([1], [0])
