from ppmq.engine.core.access import Access
from tests.rig import payloads

QUEUE = {"topic": "t", "subscriber": "s"}


def test_a_pause_lasts_over_a_restart_and_holds_back_only_deliveries(harness):
    b = harness()
    b.publish("a")
    worker = b.connect().subscribe()
    b.admin.ok(command="PAUSE", **QUEUE)
    b.publish("b")
    worker.ack(worker.take())
    assert b.counts() == {"acked": 1, "ready": 1}
    b.restart()
    worker = b.connect().subscribe()
    assert worker.take() == []
    assert b.admin.ok(command="RESUME", **QUEUE)["queues"] == [{**QUEUE, "was_paused": True}]
    assert payloads(worker.take()) == ["b"]


def test_a_paused_subscriber_is_not_dialled(harness):
    b = harness(subscriber={"Socket": "/nonexistent/s"})
    b.admin.ok(command="PAUSE", **QUEUE)
    b.publish("a")
    assert b.demanded == []
    b.admin.ok(command="RESUME", **QUEUE)
    assert "s" in b.demanded


def test_one_name_stands_for_all_of_its_queues(harness):
    b = harness()
    b.admin.ok(command="DECLARE", topic="t", subscriber="other")
    b.admin.ok(command="DECLARE", topic="u", subscriber="s")

    def paused():
        topics = b.admin.ok(command="STATS")["topics"].items()
        return {(t, s) for t, topic in topics for s, queue in topic["subscribers"].items() if queue["paused"]}

    b.admin.ok(command="PAUSE", subscriber="s")
    assert paused() == {("t", "s"), ("u", "s")}
    b.admin.ok(command="RESUME", topic="t")
    assert paused() == {("u", "s")}


def test_it_needs_admin_and_a_queue(harness):
    b = harness()
    assert b.connect(Access("w", subscribers=("s",))).ask(command="PAUSE", **QUEUE)["code"] == "denied"
    assert b.admin.ask(command="PAUSE", subscriber="typo")["code"] == "unknown_subscriber"
    assert b.admin.ask(command="PAUSE")["code"] == "invalid"
