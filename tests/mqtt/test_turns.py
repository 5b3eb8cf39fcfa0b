"""Tests what happens to sessions within one turn of the engine, and between two."""

import random
from collections import Counter

import pytest

from ppmq.backup.verifying import verify
from ppmq.engine.core.context import SLICE
from ppmq.engine.mqtt_sessions import dispatch, queue_cache, router
from ppmq.engine.mqtt_sessions.session import FOREVER_S, Subscription
from ppmq.protocol.limits import MIB
from tests.mqtt.harness import SHARED, Broker


def test_a_retained_value_comes_before_what_is_published_in_the_turn_of_subscribing():
    mq = Broker()
    mq.send("a", "old", retain=True)
    mq.settle()
    listener = mq.join("sub", "a")
    mq.send("a", "new")
    mq.settle()
    assert listener.heard == ["old", "new"]


def test_the_first_retained_value_reaches_a_subscription_of_the_same_turn():
    mq = Broker()
    mq.send("a", "x", retain=True)
    listener = mq.join("sub", "a")
    mq.settle()
    assert listener.heard == ["x"]


def test_a_value_that_is_retained_during_a_long_replay_comes_once():
    mq = Broker()
    for number in range(3 * SLICE):
        mq.send(f"a/{number}", str(number), retain=True)
    listener = mq.join("sub", "a/#")
    mq.send("a/last", "last", qos=2, retain=True)
    mq.turn()
    mq.restart()
    listener = mq.join("sub")
    mq.settle()
    assert sorted(listener.heard) == sorted(["last", *map(str, range(3 * SLICE))])


def test_a_retained_replay_ends_although_every_turn_brings_a_message():
    mq = Broker()
    for number in range(3 * SLICE):
        mq.send(f"a/{number}", "retained", retain=True)
    listener = mq.join("sub", "a/#")
    for _ in range(10):
        mq.send("a/live", "live")
        mq.turn()
    assert listener.heard.count("retained") == 3 * SLICE


def test_a_queued_message_at_qos_0_does_not_come_again_after_a_kill():
    mq = Broker()
    mq.sessions.detach(mq.join("sub", "a").session)
    mq.send("a", *["x"] * 40, qos=0, tags={"t": "x" * 300_000})
    mq.settle()
    listener = mq.join("sub")
    mq.settle()
    mq.restart()
    again = mq.join("sub")
    mq.settle()
    assert (len(listener.heard), again.heard) == (40, [])


def test_a_message_in_flight_at_qos_2_never_expires():
    mq = Broker(session_messages=1)
    mq.join("sub", "a")
    mq.send("a", "in flight", qos=2, expires=mq.instant(1))
    mq.settle()
    mq.clock.tick(2)
    mq.send("a", "new", qos=2)
    mq.sessions.detach(mq.sessions.by_id["sub"])
    listener = mq.join("sub")
    mq.settle()
    assert listener.heard == ["in flight"]


def test_a_full_window_holds_back_no_pubrel():
    mq = Broker()
    first = mq.join("sub", "a")
    mq.send("a", "1", "2", "3", qos=2)
    mq.settle()
    mq.sessions.receive(first.session, first.ids[0])
    mq.sessions.detach(first.session)
    listener = mq.join("sub", window=1)
    mq.settle()
    assert listener.heard == ["2", first.ids[0]]


def test_messages_expire_in_a_queue_that_nobody_has_used_since_the_start():
    mq = Broker()
    mq.sessions.detach(mq.join("sub", "a").session)
    mq.send("a", "x", expires=mq.instant(1))
    mq.settle()
    mq.restart()
    mq.clock.tick(2)
    mq.settle()
    assert mq.sessions.router.log.size_bytes() == 0


def test_long_names_count_against_what_a_turn_sends():
    mq, name = Broker(), "n" * 4000
    listeners = [mq.join(f"d{number}", "#", qos=0) for number in range(10)]
    mq.settle()
    mq.send(name, *[""] * 1000, qos=0)
    mq.turn()
    assert sum(len(listener.heard) for listener in listeners) * len(name) < 5 * MIB
    mq.settle()
    assert {len(listener.heard) for listener in listeners} == {1000}


def test_replayed_values_that_cannot_be_sent_count_against_a_turn_too():
    mq = Broker()
    mq.send("a/b", "x" * 3 * MIB, retain=True)
    for number in range(5):
        mq.join(f"d{number}", "a/b", window=0)
    mq.turn()
    assert mq.sessions.router.log.state.enqueued == 2
    mq.settle()
    assert mq.sessions.router.log.state.enqueued == 5


def test_a_crowd_is_served_in_slices_and_behind_others():
    mq, count = Broker(), 1300
    crowd, lone = [mq.join(f"d{number}", "all") for number in range(count)], mq.join("lone", "a")
    mq.settle()
    mq.send("all", "1")
    mq.send("a", "for one", publisher="other")
    mq.turn()
    assert lone.heard == ["for one"]
    assert 0 < sum(len(listener.heard) for listener in crowd) <= SLICE
    mq.send("all", "2", "3")
    mq.turn()
    mq.restart()
    crowd = [mq.join(f"d{number}") for number in range(count)]
    mq.send("all", "4")
    mq.settle()
    assert {tuple(listener.heard) for listener in crowd} == {("1", "2", "3", "4")}
    assert mq.totals()["queued"] == 4 * count + 1


def test_a_queue_that_is_not_in_memory_keeps_its_bound():
    mq = Broker(session_messages=2)
    for number in range(SLICE):
        mq.sessions.detach(mq.join(f"d{number}", "a").session)
    for payload in "123":
        mq.send("a", payload)
        mq.settle()
        mq.restart()
    listener = mq.join("d0")
    mq.settle()
    assert listener.heard == ["2", "3"]


@pytest.mark.parametrize("killed", [False, True])
@pytest.mark.parametrize(("qos", "inherited"), [(1, ["1", "2", "3"]), (2, ["2", "3"])])
def test_a_share_goes_to_another_member_when_its_session_ends_unless_it_began_at_qos_2(
    qos, inherited, killed
):
    mq = Broker()
    first = mq.join("first", SHARED, expiry_s=0, window=1)
    mq.sessions.subscribe(first.session, "own", Subscription(1), False)
    mq.send("a", "1", "2", "3", qos=qos)
    mq.send("own", "not shared")
    mq.sessions.detach(mq.join("heir", SHARED).session)
    mq.settle()
    assert first.heard == ["1"]
    if killed:
        mq.restart()
    else:
        mq.sessions.detach(first.session)
    heir = mq.join("heir")
    mq.settle()
    assert heir.heard == inherited
    assert mq.totals()["drops"] == {"reassigned": len(inherited), "purged": 4 - len(inherited)}


def test_a_long_share_is_handed_on_once_with_a_kill_in_every_turn():
    mq, payloads = Broker(), [str(number) for number in range(3 * SLICE)]
    first = mq.join("first", SHARED, expiry_s=0, window=0)
    mq.send("a", *payloads, qos=2)
    mq.send("a", "delayed", qos=2, delay="1s")
    mq.sessions.detach(mq.join("heir", SHARED).session)
    mq.sessions.detach(first.session)
    mq.turn()
    while mq.engine.state.context.background:
        mq.kill()
        mq.turn()
    heir = mq.join("heir")
    mq.settle()
    assert heir.heard == payloads
    mq.clock.tick(2)
    mq.settle()
    assert heir.heard == [*payloads, "delayed"]


def test_sessions_that_end_with_an_empty_queue_share_their_commits():
    mq = Broker()
    listeners = [mq.join(f"d{number}", "a", expiry_s=0) for number in range(100)]
    mq.send("a", "x")
    mq.settle()
    for listener in listeners:
        mq.sessions.acknowledge(listener.session, listener.ids, 1, refused=False)
        mq.sessions.detach(listener.session)
    changes = mq.engine.writes
    before = changes.commits
    mq.settle()
    assert changes.commits - before < 10


@pytest.mark.parametrize("seed", range(8))
def test_qos_2_comes_once_to_each_and_at_most_once_to_a_share_under_churn(seed, monkeypatch):
    monkeypatch.setattr(queue_cache, "_CACHED_QUEUES", 2)
    monkeypatch.setattr(dispatch, "_TURN_SESSIONS", 2)
    if seed % 2:  # Most steps of routing then take several turns.
        monkeypatch.setattr(router, "_TURN_EFFORT", 20)
        monkeypatch.setattr(router, "_FEW_SESSIONS", 0)
    rng, mq, sent = random.Random(seed), Broker(), []
    readers, members = [f"reader{n}" for n in range(4)], [f"member{n}" for n in range(4)]
    got, unreleased, online = {name: [] for name in readers + members}, {}, {}

    def join(name):
        expiry_s = 0 if name in members[:3] else FOREVER_S
        if not expiry_s or name not in unreleased:
            unreleased[name] = set()
        online[name] = mq.join(name, SHARED if name in members else "a", expiry_s=expiry_s, window=3)

    def answer(name):
        listener = online[name]
        packets, listener.packets = listener.packets, []
        for packet_id, payload in packets:
            if payload is None:
                unreleased[name].discard(packet_id)
                mq.sessions.complete(listener.session, packet_id)
                continue
            got[name] += [] if packet_id in unreleased[name] else [payload]
            unreleased[name].add(packet_id)
            assert mq.sessions.receive(listener.session, packet_id)
            listener.release(packet_id)
            mq.sessions.router.wake(listener.session)
        return bool(packets)

    for name in got:
        join(name)
    for step in range(400):
        name, chance = rng.choice(list(got)), rng.random()
        if chance < 0.2:
            sent += [f"{step}.{number}" for number in range(rng.randint(1, 3))]
            lifetime = {"expires": mq.instant(3600)} if chance < 0.04 else {}
            mq.send("a", *(each for each in sent if each.startswith(f"{step}.")), qos=2, **lifetime)
        elif name not in online:
            join(name)
        elif chance < 0.3:
            mq.sessions.detach(online.pop(name).session)
        else:
            answer(name)
        mq.turn()
        if rng.random() < 0.03:
            assert verify(mq.store).findings == []
            mq.kill()
            online.clear()
    for name in got.keys() - online.keys():
        join(name)
    mq.settle()
    while sum(map(answer, got)):
        mq.settle()
    assert [got[name] for name in readers] == [sent] * len(readers)
    assert max(Counter(payload for name in members for payload in got[name]).values()) == 1
    assert (mq.totals()["queued"], mq.totals()["bytes"]) == (0, 0)
    assert mq.totals()["drops"]["reassigned"] > 0
