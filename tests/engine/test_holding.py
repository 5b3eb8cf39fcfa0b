"""What an auto-created topic keeps for its subscribers, and who gets it."""

import pytest
from msgspec import structs

from ppmq.backup.verifying import verify
from ppmq.config.settings import Binding, SubscriberSettings, TopicSettings
from tests.rig import payloads


def routed(route_key, **fields):
    return {"Payload": route_key, "RouteKey": route_key, **fields}


@pytest.fixture
def b(harness):
    return harness(settings={"auto_create": True})


def bind(b, subscriber, route):
    b.admin.ok(command="BIND", topic="new", subscriber=subscriber, route=route)


def test_a_binding_takes_what_its_route_matches_and_leaves_the_rest_for_a_later_one(b):
    b.publish(*map(routed, ["eu", "us", "eu", "asia"]), topic="new")
    bind(b, "first", "eu")
    b.publish(routed("us"), topic="new")
    assert (b.counts("new", "first"), b.counts("new", "")) == ({"ready": 2}, {"ready": 2})
    b.restart()
    bind(b, "first", "asia")
    assert payloads(b.connect().subscribe("new", "first").drain()) == ["eu", "eu", "asia"]
    assert payloads(b.connect().subscribe("new", "second").drain()) == ["us"]
    assert list(b.topic("new")["subscribers"]) == ["first", "second"]
    assert verify(b.store).findings == []


def test_a_holding_queue_that_has_handed_over_everything_is_gone(b, clock):
    b.publish(routed("eu", Delay="1s"), routed("eu"), topic="new")
    bind(b, "s", "eu")
    assert (list(b.topic("new")["subscribers"]), b.counts("new")) == (["s"], {"ready": 1, "delayed": 1})
    clock.tick(2)
    assert len(b.connect().subscribe("new").drain()) == 2
    assert verify(b.store).findings == []


def test_the_bindings_of_a_config_file_each_get_what_their_routes_match(b):
    b.publish(*map(routed, ["eu", "us", "asia/east"]), topic="new")
    topic = TopicSettings("new", subscribers=(Binding("a", "+"), Binding("b", "us")))
    b.settings = structs.replace(
        b.settings, topics=(topic,), subscribers=tuple(map(SubscriberSettings, "ab"))
    )
    b.restart()
    assert [payloads(b.connect().subscribe("new", name).drain()) for name in "ab"] == [["eu", "us"], ["us"]]
    assert b.counts("new", "") == {"ready": 1}


def test_a_holding_queue_that_is_purged_beside_a_subscriber_is_gone(b):
    b.publish(routed("us"), topic="new")
    bind(b, "s", "eu")
    assert b.admin.ok(command="PURGE", topic="new")["count"] == 1
    assert list(b.topic("new")["subscribers"]) == ["s"]
    assert verify(b.store).findings == []


def test_only_a_topics_first_subscriber_inherits_its_pause(b):
    b.publish(routed("eu"), routed("us"), topic="new")
    b.admin.ok(command="PAUSE", topic="new")
    bind(b, "first", "eu")
    assert b.connect().subscribe("new", "first").take() == []
    assert payloads(b.connect().subscribe("new", "later").take()) == ["us"]


@pytest.mark.parametrize("killed", [False, True])
def test_a_long_backlog_arrives_whole_and_before_newer_messages(b, killed):
    b.publish(*({"Payload": str(n), "RouteKey": "eu" if n % 2 else "us"} for n in range(1200)), topic="new")
    b.admin.tell(command="BIND", topic="new", subscriber="s", route="eu")
    b.admin.tell(topic="new", messages=[routed("eu")])
    b.turn()
    if killed:
        b.restart()
    assert payloads(b.connect().subscribe("new").drain()) == [*map(str, range(1, 1200, 2)), "eu"]
    assert verify(b.store).findings == []


def test_a_newer_version_of_a_key_wins_over_the_one_that_was_held(b):
    b.publish("makes the topic", topic="new")
    b.admin.ok(command="DECLARE", topic="new", options={"Dedupe": True})
    b.publish(routed("eu", Key="k", Payload="old"), routed("eu", Key="other"), topic="new")
    b.admin.tell(command="BIND", topic="new", subscriber="s", route="eu")
    b.publish(routed("eu", Key="k", Payload="new"), topic="new")
    assert payloads(b.connect().subscribe("new").drain()) == ["eu", "new"]
    assert b.counts("new") == {"acked": 2, "replaced": 1}
    assert verify(b.store).findings == []
