import pytest

from tests.engine.harness import EngineHarness, HandClock, one_queue


def queue_of(harness):
    return harness.admin.ok(command="STATS")["topics"]["t"]["subscribers"]["s"]


def work(harness, outcomes):
    """Publish a message for each outcome, and ack it for a "." or give it up for an "x"."""
    worker = harness.connect().subscribe()
    for outcome in outcomes:
        harness.publish("m")
        if outcome == ".":
            worker.ack(worker.take())
        else:
            worker.nack(worker.take(), dead=True)
    worker.die()


@pytest.mark.parametrize(
    ("outcomes", "sentence"),
    [
        ("xx", None),
        ("x.x.x.x.", None),
        ("xxx....", None),
        ("." * 50 + "xx.x", "3 of its last 4 attempts failed"),
        ("x...." * 30 + "x" * 25, "20 of its last 20 attempts failed"),
    ],
)
def test_a_queue_is_failing_while_its_recent_attempts_mostly_fail(outcomes, sentence):
    harness = EngineHarness(one_queue(), clock=HandClock())
    work(harness, outcomes)
    assert queue_of(harness)["trouble"].get("failing") == sentence
    harness.clock.tick(601)
    assert "failing" not in queue_of(harness)["trouble"]
    harness.restart()
    assert queue_of(harness)["failed"] == outcomes.count("x")


def test_a_timeout_and_a_lost_worker_count_as_failed_and_an_unsubscribe_does_not():
    harness = EngineHarness(one_queue({"AckRetry": "1s"}), clock=HandClock())
    harness.publish("a", "b")
    worker = harness.connect().subscribe()
    worker.ok(command="UNSUBSCRIBE", subscriber="s")
    assert queue_of(harness)["failed"] == 0
    worker.subscribe()
    harness.clock.tick(2)
    harness.settle()
    assert queue_of(harness)["failed"] == 2
    worker.die()
    assert queue_of(harness)["failed"] == 4


@pytest.mark.parametrize("limit", [{"MaxQueued": 10}, {"MaxBytes": 2000}])
def test_a_queue_is_dropping_for_a_while_even_once_it_is_drained(limit):
    harness = EngineHarness(one_queue({**limit, "WhenFull": "drop"}), clock=HandClock())
    for _ in range(100):
        harness.publish(*["x" * 50] * 10)
    dropped = queue_of(harness)["dropped"]
    harness.admin.ok(command="PURGE", topic="t", subscriber="s")
    assert queue_of(harness)["trouble"] == {"dropping": f"dropped {dropped} messages for lack of room"}
    harness.clock.tick(601)
    assert (queue_of(harness)["trouble"], dropped > 900) == ({}, True)


def test_the_end_of_a_traceback_stays_with_a_dead_letter_until_it_is_redriven():
    harness, queue = EngineHarness(one_queue()), {"topic": "t", "subscriber": "s"}
    harness.publish("a")
    worker = harness.connect().subscribe()
    worker.nack(worker.take(), dead=True, detail="frame\n" * 5000 + "KeyError")
    harness.restart()
    [dead] = harness.admin.ok(command="DEAD", **queue)["messages"]
    assert (len(dead["Detail"]), dead["Detail"][-8:]) == (4000, "KeyError")
    [found] = harness.admin.ok(command="WHY", keys=[1], **queue)["subscribers"]["s"]["messages"]
    assert found["detail"] == dead["Detail"]
    harness.admin.ok(command="REDRIVE", **queue)
    assert "Detail" not in harness.admin.ok(command="PEEK", **queue)["messages"][0]
