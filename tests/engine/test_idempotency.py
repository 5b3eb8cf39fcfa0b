"""Idempotency keys, receipts, producers' sequence numbers and claims."""

from tests.rig import payloads

QUEUE = {"topic": "t", "subscriber": "s"}


def once(key):
    return {"Payload": key, "IdempotencyKey": key}


def test_a_repeated_key_gets_the_first_offset_also_after_an_ack_and_a_restart(harness):
    b = harness()
    b.publish(once("a"))
    b.connect().subscribe().drain()
    b.restart()
    reply = b.publish(once("b"), once("a"), once("b"), "c")
    assert (reply["offsets"], reply["duplicates"]) == ([2, 1, 2, 3], [1, 2])
    assert payloads(b.connect().subscribe().drain()) == ["b", "c"]


def test_a_key_lapses_after_its_ttl_and_leaves_nothing_behind(harness, clock):
    b = harness(IdempotencyTTL="10m")
    b.publish(once("a rare key"))
    b.connect().subscribe().drain()
    clock.tick(599)
    assert b.publish(once("a rare key"))["duplicates"] == [0]
    clock.tick(3)
    b.settle()
    assert not any(b"a rare key" in key for key in b.stored())
    assert b.publish(once("a rare key"))["offsets"] == [2]


def test_a_repeat_is_confirmed_by_a_full_queue(harness):
    b = harness(MaxQueued=1)
    b.publish(once("a"))
    assert b.publish(once("a"))["offsets"] == [1]


def test_a_refused_publish_does_not_use_up_its_key(harness):
    b = harness(MaxQueued=1)
    b.publish("a")
    assert b.admin.ask(topic="t", messages=[once("b")])["code"] == "queue_full"
    b.connect().subscribe().drain()
    assert "duplicates" not in b.publish(once("b"))


def test_a_receipt_outlasts_a_long_stop_of_the_daemon(harness, clock):
    b = harness()
    b.publish("a", "b", receipt="r")
    clock.tick(86_400)
    b.restart()
    reply = b.publish("a", "b", receipt="r")
    assert (reply["offsets"], reply["duplicates"], b.counts()) == ([1, 2], [0, 1], {"ready": 2})


def test_a_receipt_for_other_messages_is_a_conflict(harness):
    b = harness()
    b.publish("a", "b", receipt="r")
    assert b.admin.ask(topic="t", messages=[{"Payload": "c"}], receipt="r")["code"] == "conflict"


def test_a_producers_numbers_never_lapse(harness, clock):
    b = harness()
    b.publish("1", "2", producer="p", sequence=1)
    clock.tick(400 * 86_400)
    b.restart()
    assert b.publish("2", "3", producer="p", sequence=2)["duplicates"] == [0]
    assert b.admin.ok(command="PRODUCER", producer="p")["sequence"] == 3
    assert payloads(b.connect().subscribe().drain()) == ["1", "2", "3"]


def claim(b, command, holder, **fields):
    return b.admin.ok(command=command, claim="id", holder=holder, **QUEUE, **fields).get("state")


def test_a_claim_is_held_by_one_until_its_lease_ends(harness, clock):
    b = harness()
    assert claim(b, "ACQUIRE", "one", ttl="10s") == "acquired"
    b.restart()
    assert claim(b, "ACQUIRE", "two") == "busy"
    clock.tick(11)
    assert claim(b, "ACQUIRE", "two") == "acquired"


def test_only_its_holder_releases_a_claim(harness):
    b = harness()
    claim(b, "ACQUIRE", "one")
    claim(b, "RELEASE", "two")
    assert claim(b, "ACQUIRE", "two") == "busy"
    claim(b, "RELEASE", "one")
    assert claim(b, "ACQUIRE", "two") == "acquired"


def test_a_finished_claim_is_done_for_its_ttl(harness, clock):
    b = harness()
    claim(b, "FINISH", "one", ttl="1h")
    assert claim(b, "ACQUIRE", "one") == "done"
    clock.tick(3601)
    assert claim(b, "ACQUIRE", "two") == "acquired"
