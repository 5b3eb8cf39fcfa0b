"""Declarations at run time, and edits of the config."""

import pytest
from msgspec import structs

from ppmq.config.settings import Binding
from ppmq.engine.core.access import Access
from tests.engine.harness import one_queue
from tests.rig import payloads


def routed(route_key):
    return {"Payload": route_key, "RouteKey": route_key}


def test_what_is_declared_and_bound_lasts(harness):
    b = harness()
    b.admin.ok(command="DECLARE", topic="new", options={"Priorities": 2})
    b.admin.ok(command="DECLARE", subscriber="w", options={"BatchSize": 1})
    b.admin.ok(command="BIND", topic="new", subscriber="w")
    b.restart()
    b.publish({"Payload": "later", "Priority": 1}, "first", topic="new")
    assert payloads(b.connect().subscribe("new", "w").take()) == ["first"]


def test_routes_choose_messages_once_each_and_unbinding_keeps_the_backlog(harness):
    b = harness()
    b.admin.ok(command="DECLARE", subscriber="w")
    for route in ("home/#", "+/door"):
        b.admin.ok(command="BIND", topic="t", subscriber="w", route=route)
    b.publish(*map(routed, ["home/door", "shed/door", "shed/lamp", "home"]), "no route")
    b.admin.ok(command="UNBIND", topic="t", subscriber="w", route="home/#")
    b.publish(*map(routed, ["home/lamp", "barn/door"]))
    taken = b.connect().subscribe(subscriber="w").drain()
    assert payloads(taken) == ["home/door", "shed/door", "home", "barn/door"]


@pytest.mark.parametrize(
    "frame",
    [
        {"command": "DELETE", "topic": "t"},
        {"command": "DELETE", "subscriber": "s"},
        {"command": "DELETE", "topic": "t", "subscriber": "s"},
        {"command": "UNBIND", "topic": "t", "subscriber": "s"},
        {"command": "DECLARE", "topic": "t", "options": {"Dedupe": True}},
        {"command": "DECLARE", "topic": "t/nested"},
    ],
)
def test_what_contradicts_the_file_is_a_conflict(harness, frame):
    assert harness().admin.ask(**frame)["code"] == "conflict"


def test_a_deleted_topic_leaves_nothing_despite_a_kill_and_returns_under_a_new_epoch(harness):
    b = harness()
    b.admin.ok(command="DECLARE", subscriber="w")
    before = set(b.stored())
    epoch = b.admin.ok(command="DECLARE", topic="new", subscriber="w", options={"Dedupe": True})["epoch"]
    b.publish(*({"Key": str(n), "Payload": "x", "Delay": "1h"} for n in range(1000)), topic="new")
    b.admin.tell(id=1, command="DELETE", topic="new")
    b.turn()
    b.restart()
    assert set(b.stored()) == before
    assert b.admin.ok(command="DECLARE", topic="new")["epoch"] != epoch


def test_a_deleted_subscriber_lets_go_of_its_messages_and_others_keep_theirs(harness):
    b = harness()
    b.admin.ok(command="DECLARE", topic="t", subscriber="w")
    b.publish(*"abc")
    b.connect().subscribe(subscriber="w")
    b.admin.ok(command="DELETE", subscriber="w")
    assert payloads(b.connect().subscribe().drain()) == list("abc")
    assert (b.topic()["bytes"], list(b.topic()["subscribers"])) == (0, ["s"])


def test_a_topic_made_by_use_keeps_its_messages_for_its_first_subscriber_alone(harness):
    b = harness(settings={"auto_create": True})
    b.publish("early", topic="new")
    b.restart()
    first, second = b.connect().subscribe("new", "first"), b.connect().subscribe("new", "second")
    b.publish("late", topic="new")
    assert (payloads(first.drain()), payloads(second.drain())) == (["early", "late"], ["late"])


def test_unknown_names_are_refused_without_auto_create(harness):
    b = harness()
    assert b.admin.ask(topic="other", messages=[{"Payload": "a"}])["code"] == "unknown_topic"
    assert b.admin.ask(command="SUBSCRIBE", topic="t", subscriber="other")["code"] == "unknown_subscriber"
    assert b.admin.ask(command="OTHER")["code"] == "unknown_command"


def test_a_backlog_that_left_the_config_is_an_orphan_until_it_is_put_back(harness):
    b = harness()
    b.publish("kept")
    whole, b.settings = b.settings, structs.replace(b.settings, topics=(), subscribers=())
    b.restart()
    assert b.topic()["orphaned"]
    assert (b.topic()["subscribers"]["s"]["orphaned"], b.counts()) == (True, {"ready": 1})
    assert b.admin.ask(topic="t", messages=[{"Payload": "a"}])["code"] == "unknown_topic"
    b.settings = whole
    b.restart()
    assert payloads(b.connect().subscribe().drain()) == ["kept"]


def test_an_orphan_is_deleted_by_name(harness):
    b = harness()
    b.publish("a rare payload")
    b.settings = structs.replace(b.settings, topics=())
    b.restart()
    b.admin.ok(command="DELETE", topic="t")
    assert not any(b"a rare payload" in value for value in b.stored().values())


def test_lowering_priorities_and_switching_dedupe_strand_nothing(harness):
    b = harness(Priorities=3, Dedupe=True)
    b.publish({"Key": "k", "Payload": "deduped", "Priority": 2})
    for dedupe, payload in [(False, "plain"), (True, "other")]:
        b.settings = one_queue({"Dedupe": dedupe})
        b.restart()
        b.publish({"Key": "o" if dedupe else "k", "Payload": payload})
    assert payloads(b.connect().subscribe().drain()) == ["plain", "other", "deduped"]
    assert b.topic()["bytes"] == 0


def test_an_orphan_that_first_use_revives_keeps_its_routes_and_follows_the_file_again(harness):
    def with_route(route):
        topic = structs.replace(whole.topics[0], subscribers=(Binding("s", route),))
        return structs.replace(whole, topics=(topic,))

    b = harness(settings={"auto_create": True})
    whole = b.settings
    b.admin.ok(command="DECLARE", topic="t", subscriber="other")
    for b.settings in (with_route("home"), structs.replace(whole, topics=()), with_route("shed")):
        b.restart()
        b.publish(routed("home"), routed("shed"))
    assert payloads(b.connect().subscribe().drain()) == ["home", "home", "shed"]


def test_a_user_who_may_not_read_a_topic_gets_no_queue_or_cursor_on_it(harness):
    user = harness(settings={"auto_create": True}).connect(Access("u", subscribers=("mine",)))
    assert user.ask(command="SUBSCRIBE", topic="t", subscriber="mine")["code"] == "denied"
    assert user.ask(command="DECLARE", topic="t", cursor="mine")["code"] == "denied"


def test_a_user_cannot_settle_what_it_may_not_receive(harness):
    b = harness()
    b.publish(routed("secret"), routed("open"))
    queue = b.connect().subscribe().queue
    user = b.connect(Access("u", subscribers=("s",), deny=("t/secret",)))
    assert user.ok(command="NACK", keys=[1], dead=True, **queue)["count"] == 0
    user.ok(acks=[1, 2], **queue)
    assert b.counts() == {"in_flight": 1, "acked": 1}
