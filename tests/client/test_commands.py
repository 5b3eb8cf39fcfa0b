import json
from datetime import timedelta

import pytest

import ppmq
from ppmq.client.sync.client import read_raw


def test_a_named_queue_takes_options_of_its_topic_and_its_subscriber(serve, connect):
    daemon = serve()
    jobs = connect(daemon.socket).queue(
        "jobs", max_attempts=2, retry_delays=[0.01], batch_size=1, dead_ttl="1h"
    )
    jobs.publish("a")
    jobs.publish_many(["b"], delay=3600)
    subscription = jobs.subscribe()
    for attempt in (1, 2):
        message = subscription.get()
        assert (message.payload, message.attempt) == ("a", attempt)
        message.nack()
    assert (jobs.stats()["dead"], jobs.stats()["delayed"]) == (1, 1)


def test_the_options_of_a_history_are_spelled_like_the_others(serve, connect):
    mq = connect(serve().socket)
    mq.declare("news", history={"size": 2, "ttl": 3600, "meta_ttl": timedelta(days=1)})
    mq.publish_many("news", list("abc"))
    assert [message.payload for message in mq.history("news")] == ["b", "c"]


def test_a_timeout_may_be_any_duration(serve, connect):
    subscription = connect(serve().socket, timeout="30s").subscribe("t", "s")
    assert [subscription.get(timeout) for timeout in ("1ms", timedelta(0), -1)] == [None] * 3


def test_a_misspelt_option_is_refused_by_name(serve, connect):
    with pytest.raises(ppmq.Refused, match="MaxAtempts"):
        connect(serve().socket).queue("jobs", max_atempts=2)


def test_routes_are_bound_and_unbound_and_a_topic_deleted(serve, connect):
    mq = connect(serve().socket)
    mq.declare("sensors")
    mq.declare(subscriber="panel", batch_size=5)
    mq.bind("sensors", "panel", "home/#")
    for route_key in ("home/hall", "garden"):
        mq.publish("sensors", route_key, route_key=route_key)
    mq.unbind("sensors", "panel")
    mq.publish("sensors", "too late", route_key="home/hall")
    assert [message.payload for message in mq.peek("sensors", "panel")] == ["home/hall"]
    mq.delete("sensors")
    assert list(mq.stats()["topics"]) == ["t"]


def test_peek_turns_pages_and_purge_takes_only_what_is_named(serve, connect):
    mq = connect(serve().socket)
    mq.publish_many("t", (ppmq.Outgoing(str(n), key=f"key{n}") for n in range(2500)))
    assert [message.offset for message in mq.peek("t", "s", limit=2200)] == list(range(1, 2201))
    assert [message.key for message in mq.peek("t", "s", keys="key7")] == ["key7"]
    assert mq.purge("t", "s", keys=[]) == mq.purge("t", "s", limit=0) == 0
    assert (mq.purge("t", "s", keys=["key0", 2]), mq.purge("t", "s")) == (2, 2498)


def test_dead_messages_are_redriven_or_purged(serve, connect):
    mq = connect(serve().socket)
    mq.publish_many("t", list("abc"))
    with mq.subscribe("t", "s") as subscription:
        for _ in range(3):
            subscription.get().nack(dead=True)
    assert (mq.redrive("t", "s", limit=1), mq.purge("t", "s", dead=True), mq.dead("t", "s")) == (1, 2, [])
    assert [message.payload for message in mq.peek("t", "s")] == ["a"]


def test_drops_can_be_watched(serve, connect):
    mq = connect(serve({"MaxQueued": 1, "WhenFull": "drop"}).socket)
    with mq.watch_drops() as drops:
        mq.publish("t", "a")
        mq.publish("t", "b")
        assert drops.get() == ppmq.Drop("t", "s", "queue_full", [1])


def test_any_command_can_be_requested(serve, connect):
    mq = connect(serve().socket)
    epoch = mq.request("DECLARE", topic="t", cursor="c")["epoch"]
    assert mq.request(None, topic="t", messages=[{"Payload": "x"}]) == {"epoch": epoch, "offsets": [1]}
    assert mq.request("read", topic="t")["messages"][0]["Payload"] == "x"
    with pytest.raises(ppmq.Refused) as refusal:
        mq.request("DANCE")
    assert refusal.value.code == "unknown_command"


def test_only_what_is_safe_is_repeated_after_a_lost_reply(serve, connect, relay):
    daemon = serve()
    network = relay(daemon)
    mq = connect(network.address)
    mq.publish_many("t", list("abc"))
    network.replies_to_lose = 1
    with pytest.raises(ppmq.Unavailable) as failure:
        mq.purge("t", "s", limit=1)
    assert failure.value.uncertain
    network.replies_to_lose = 1
    assert [message.payload for message in mq.peek("t", "s")] == ["b", "c"]


def test_a_raw_read_outlasts_a_lost_reply_and_raises_a_refusal(serve, relay):
    between = relay(serve())
    with ppmq.connect(between.address) as mq:
        mq.declare("t", "s")
        first, _ = mq.publish("t", "a"), mq.publish("t", "b")
        between.replies_to_lose = 1
        reply = read_raw(mq, "t", ppmq.Position(first.epoch, first.offset), 10)
        assert [message["Payload"] for message in json.loads(reply)["messages"]] == ["b"]
        assert between.requests.count(b'"READ"') == 2
        with pytest.raises(ppmq.Refused) as refusal:
            read_raw(mq, "t", ppmq.Position("another", 1), 10)
        assert refusal.value.code == "position_lost"
