"""Tests when messages at QoS 0 reach the disk, and who may see them before that."""

import pytest

from ppmq.config.settings import Binding, HistorySettings, SubscriberSettings, TopicSettings
from ppmq.protocol.limits import MIB, SECOND_NS
from tests.mqtt.harness import Broker

QUEUE = {"subscribers": (SubscriberSettings("s"),), "topics": (TopicSettings("t", (Binding("s"),)),)}
TOPICS = {
    "built-in": {},
    "queue": QUEUE,
    "dropping": {**QUEUE, "topics": (TopicSettings("t", (Binding("s"),), max_queued=50, when_full="drop"),)},
    "history size": {"topics": (TopicSettings("t", history=HistorySettings(size=50)),)},
    "history ttl": {"topics": (TopicSettings("t", history=HistorySettings(ttl_ns=2 * SECOND_NS)),)},
}


def commits_during(mq, action):
    before = mq.engine.writes.commits
    action()
    return mq.engine.writes.commits - before


def send(mq, payload="x", **fields):
    mq.send("t/a", payload, qos=0, **fields)
    mq.turn()


@pytest.mark.parametrize("config", TOPICS.values(), ids=TOPICS)
def test_retained_readings_share_a_sync_every_ten_seconds_and_subscribers_get_them_at_once(config):
    mq = Broker(config)
    panel = mq.join("panel", "t/#")
    mq.sessions.detach(mq.join("absent", "t/#").session)
    mq.send("t/first", "x", retain=True)
    mq.settle()
    mq.sessions.acknowledge(panel.session, panel.ids, 1, refused=False)
    mq.engine.commit()

    def readings():
        for count in range(3500):
            mq.clock.tick(0.009)
            mq.send(f"t/{count % 100}", f"reading {count}", qos=0, retain=True)
            mq.turn()
            assert panel.packets[-1][1] == f"reading {count}"

    assert commits_during(mq, readings) == 3


def test_a_last_reading_is_on_disk_after_ten_seconds_without_another():
    mq = Broker()
    send(mq, "last", retain=True)
    mq.clock.tick(mq.engine.sleep_ns() / 1e9 + 0.001)
    assert commits_during(mq, mq.turn) == 1
    mq.kill()
    listener = mq.join("sub", "#")
    mq.settle()
    assert listener.heard == ["last"]


def test_an_ack_does_not_wait_as_long_as_a_reading():
    mq = Broker()
    listener = mq.join("sub", "a")
    mq.send("a", "x")
    mq.engine.commit()
    mq.settle()
    send(mq, retain=True)
    assert mq.engine.sleep_ns() == 10 * SECOND_NS
    mq.sessions.acknowledge(listener.session, listener.ids, 1, refused=False)
    mq.turn()
    assert mq.engine.sleep_ns() == SECOND_NS // 4


def test_large_readings_do_not_pile_up_in_memory():
    mq = Broker()
    for _ in range(10):
        send(mq, "x" * MIB, retain=True)
        mq.turn()
        assert mq.engine.writes.added_bytes < 4 * MIB


@pytest.mark.parametrize("command", [{"command": "WATCH"}, {"command": "SUBSCRIBE", "subscriber": "s"}])
def test_a_watcher_or_a_worker_gets_a_reading_at_once_but_only_after_its_sync(command):
    mq = Broker(QUEUE)
    send(mq, "before it came")
    reader = mq.connect()
    assert commits_during(mq, lambda: reader.ok(topic="t", **command)) == 1
    if early := reader.take():
        reader.ok(topic="t", subscriber="s", acks=[early[0]["Offset"]])
    assert commits_during(mq, lambda: send(mq, "live")) == 1
    assert reader.take()[-1]["Payload"] == "live"


def test_a_frame_without_an_id_is_synced_though_a_reading_follows_it_in_its_turn():
    mq = Broker(QUEUE)
    mq.admin.tell(topic="t", messages=[{"Payload": "frame"}])
    assert commits_during(mq, lambda: send(mq)) == 1
