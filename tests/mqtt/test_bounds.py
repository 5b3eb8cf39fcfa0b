"""Tests the bounds on a session's bytes, and on the routing that one turn does."""

from itertools import pairwise

import pytest
from msgspec import msgpack, structs

from ppmq.backup.verifying import verify
from ppmq.engine.core import keys
from ppmq.engine.mqtt_sessions import router
from ppmq.engine.mqtt_sessions.session import Subscription
from ppmq.protocol.limits import KIB, MIB
from tests.mqtt.harness import SHARED, Broker


def away(mq, client_id="sub", filter="#"):
    mq.sessions.detach(mq.join(client_id, filter).session)


def first_letters(mq, client_id="sub"):
    listener = mq.join(client_id)
    mq.settle()
    return "".join(payload[0] for payload in listener.heard)


def test_an_absent_session_keeps_its_newest_bytes_and_gives_up_qos_0_first():
    mq = Broker(session_bytes=35 * KIB)
    away(mq)
    for letter, qos in zip("abcdef", (1, 0, 1, 1, 2, 1), strict=True):
        mq.send("a", letter * 10 * KIB, qos=qos)
        mq.engine.commit()
        mq.restart()
        assert letter != "d" or mq.totals()["drops"] == {"queue_full": 1}
    assert 30 * KIB < mq.totals()["clients"]["sub"]["bytes"] == mq.totals()["bytes"] <= 35 * KIB
    assert first_letters(mq) == "def"


@pytest.mark.parametrize("fields", [{}, {"delay": "1s"}, {"expires": "2200-01-01T00:00:00Z"}])
def test_a_message_past_session_bytes_goes_alone(fields):
    mq = Broker(session_bytes=10 * KIB)
    away(mq)
    mq.send("a", "a", "b" * 20 * KIB, "c", **fields)
    mq.clock.tick(2)
    assert first_letters(mq) == "ac"


def test_a_client_that_keeps_up_gets_a_message_past_session_bytes():
    mq = Broker(session_bytes=KIB)
    listener = mq.join("sub", "a")
    for count in (1, 2):
        mq.send("a", "x" * MIB)
        mq.settle()
        assert len(listener.heard) == count
        mq.sessions.acknowledge(listener.session, listener.ids[-1:], 1, refused=False)


def test_what_is_in_flight_counts_until_it_is_acknowledged():
    mq = Broker(session_bytes=25 * KIB)
    listener = mq.join("sub", "a")
    for letter in "abc":
        mq.send("a", letter * 10 * KIB)
        mq.settle()
    mq.sessions.acknowledge(listener.session, listener.ids[:1], 1, refused=False)
    mq.send("a", "d" * 10 * KIB)
    mq.settle()
    assert [payload[0] for payload in listener.heard] == ["a", "b", "d"]


def test_session_bytes_defaults_to_a_quarter_of_a_small_store():
    mq = Broker({"max_disk_bytes": 4 * MIB})
    away(mq)
    for _ in range(30):
        mq.send("a", "x" * 100 * KIB)
    assert 0.9 * MIB < mq.totals()["bytes"] <= MIB


def test_session_bytes_never_trims_a_backlog_from_before_bytes_were_counted():
    mq = Broker()
    away(mq)
    mq.send("a", *(letter * 10 * KIB for letter in "abcde"))
    mq.settle()
    queue_key = keys.owned(mq.sessions.by_id["sub"].entry.queue_id) + keys.STATE
    released_lengths = {keys.SESSIONS_STATE: 5, queue_key: 8}
    mq.store.write(
        {key: msgpack.encode(msgpack.decode(mq.store.get(key))[:n]) for key, n in released_lengths.items()}
    )
    mq.settings = structs.replace(
        mq.settings, limits=structs.replace(mq.settings.limits, session_bytes=25 * KIB)
    )
    for letter in "wxyz":
        mq.kill()
        mq.send("a", letter * 10 * KIB)
        mq.settle()
    assert verify(mq.store).findings == []
    assert first_letters(mq) == "abcdeyz"


def test_retained_values_past_session_bytes_all_come_as_the_client_takes_them():
    mq = Broker(session_bytes=40 * KIB)
    for number in range(50):
        mq.send(f"a/{number}", "x" * 5 * KIB, retain=True)
    listener = mq.join("sub", "a/#")
    for _ in range(50):
        mq.settle()
        mq.sessions.acknowledge(listener.session, listener.ids, 1, refused=False)
    assert (len(listener.heard), mq.totals()["dropped"]) == (50, 0)


@pytest.mark.parametrize("killed", [False, True])
def test_timed_messages_reach_many_sessions_in_slices_once_each_and_in_order(killed):
    mq, payloads = Broker(), [str(number) for number in range(100)]
    for number in range(60):
        away(mq, f"d{number}", "a")
    away(mq, "member", SHARED)
    mq.settle()
    mq.send("a", *payloads, expires=mq.instant(3600))
    mq.send("a", "last", publisher="other")
    enqueued = [0]
    while mq.sessions.router.unrouted:
        mq.turn()
        enqueued.append(mq.sessions.router.log.state.enqueued)
        if killed:
            assert verify(mq.store).findings == []
            mq.kill()
    assert max(after - before for before, after in pairwise(enqueued)) < 3500
    listeners = [mq.join(client_id) for client_id in list(mq.sessions.by_id)]
    mq.settle()
    assert {tuple(listener.heard) for listener in listeners} == {(*payloads, "last")}


def test_a_message_for_many_is_stored_once_though_it_takes_several_turns(monkeypatch):
    monkeypatch.setattr(router, "_TURN_EFFORT", 100)
    mq = Broker()
    for number in range(50):
        away(mq, f"d{number}")
    mq.send("a", "x" * 100 * KIB)
    mq.turn()
    assert mq.sessions.router.unrouted
    mq.settle()
    assert (mq.totals()["queued"], mq.totals()["bytes"] // (100 * KIB)) == (50, 1)


def test_a_session_that_begins_anew_during_a_step_does_not_get_the_old_one_s_message(monkeypatch):
    monkeypatch.setattr(router, "_TURN_EFFORT", 100)
    mq = Broker()
    listeners = [mq.join(f"d{number:02}", "a", expiry_s=0) for number in range(50)]
    mq.send("a", "x")
    mq.turn()
    mq.sessions.detach(listeners.pop().session)
    newcomer = mq.join("d49")
    mq.sessions.subscribe(newcomer.session, "b", Subscription(1), False)
    mq.settle()
    assert ({tuple(each.heard) for each in listeners}, newcomer.heard) == ({("x",)}, [])
    assert verify(mq.store).findings == []
