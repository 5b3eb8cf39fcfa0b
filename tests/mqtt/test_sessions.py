"""Tests sessions, their queues, and what survives a kill."""

import resource
import signal

from tests.mqtt.device import PUBACK, PUBCOMP, PUBREC, PUBREL, publish_packet
from tests.rig import eventually


def test_qos_2_happens_once_with_a_kill_in_every_state(broker):
    mq = broker()
    mq.resume("sub").subscribe("a", 2)
    assert mq.resume("pub").publish("a", "once", 2, id=7) == 0
    first = mq.devices[0].take()

    mq.daemon.restart()  # The publisher has yet to send PUBREL, and the subscriber PUBREC.
    pub, sub = mq.resume("pub"), mq.resume("sub")
    assert pub.publish("a", "once", 2, id=7) == 0
    assert (pub.resumed, sub.take()) == (1, first._replace(dup=1))
    sub.answer(PUBREC, first.id)
    assert sub.expect(PUBREL) == first.id.to_bytes(2)
    pub.answer(PUBREL, 7)
    assert pub.expect(PUBCOMP) == b"\0\7"

    mq.daemon.restart()  # Only the PUBREL is left to resend, and the publisher's id is free.
    pub, sub = mq.resume("pub"), mq.resume("sub")
    assert sub.expect(PUBREL) == first.id.to_bytes(2)
    sub.answer(PUBCOMP, first.id)
    pub.answer(PUBREL, 7)
    assert pub.expect(PUBCOMP)[2] == 0x92
    sub.ping()
    pub.publish("a", "next", 2, id=7)
    second = sub.take()

    mq.daemon.restart()
    sub = mq.resume("sub")
    assert (second.payload, sub.take()) == (b"next", second._replace(dup=1))
    sub.ping()


def test_what_was_in_flight_goes_first_within_the_new_window(broker):
    mq = broker()
    sub, pub = mq.resume("sub", ReceiveMaximum=3), mq.connect()
    sub.subscribe("a")
    for number in range(5):
        pub.publish("a", str(number))
    sent = [sub.take() for _ in range(3)]
    sub.ping()
    again = mq.resume("sub", ReceiveMaximum=1)
    assert sub.dismissal() == 0x8E
    for message in sent:
        assert again.take() == message._replace(dup=1)
        again.ping()
        again.answer(PUBACK, message.id)
    assert again.drain(2) == ["3", "4"]


def test_a_full_queue_gives_up_the_expired_then_qos_0_then_the_oldest(broker):
    mq = broker(Limits={"SessionMessages": 3})
    sub, pub = mq.resume("sub", ReceiveMaximum=1), mq.connect()
    sub.subscribe("a")
    pub.publish("a", "in flight", MessageExpiryInterval=1)
    pub.publish("a", "oldest")
    pub.publish("a", "clock", MessageExpiryInterval=1)
    eventually(lambda: mq.stats()["expired"] == 1)
    pub.publish("a", "qos 0", 0)
    for payload, expired, drops in (("x", 2, 0), ("y", 2, 1), ("z", 2, 2)):
        pub.publish("a", payload)
        assert (mq.stats()["expired"], mq.stats()["drops"].get("queue_full", 0)) == (expired, drops)
        if payload == "y":
            assert mq.stats()["clients"]["sub"]["ready"] == 3
    assert mq.resume("sub").drain(3) == ["x", "y", "z"]


def test_the_new_message_is_dropped_if_all_others_are_in_flight(broker):
    mq = broker(Limits={"SessionMessages": 2})
    mq.resume("sub").subscribe("a")
    pub = mq.connect()
    for payload in "123":
        pub.publish("a", payload)
    assert mq.resume("sub").drain(2) == ["1", "2"]
    assert mq.stats()["drops"] == {"queue_full": 1}


def test_a_message_over_the_packet_size_is_dropped_and_counted(broker):
    mq = broker()
    sub, pub = mq.connect("sub", MaximumPacketSize=64), mq.connect()
    sub.subscribe("a")
    for qos in (0, 1):
        pub.publish("a", "x" * 64, qos)
        pub.publish("a", "small", qos)
    assert sub.drain(2) == ["small", "small"]
    assert mq.stats()["clients"]["sub"]["drops"] == {"too_large": 2}


def test_a_backlog_keeps_its_order_and_its_bytes_go_with_its_session(broker):
    mq = broker({"ReceiveMaximum": 5000})
    for name in ("reader", "quitter"):
        device = mq.resume(name)
        device.subscribe("a/#")
        device.leave()
    pub, count = mq.connect(), 3000
    pub.send(b"".join(publish_packet(f"a/{n % 3}", str(n), int(n % 100 > 0), n + 1) for n in range(count)))
    for _ in range(count - count // 100):
        pub.expect(PUBACK)
    mq.daemon.restart()
    assert mq.resume("reader").drain(count) == list(map(str, range(count)))
    assert not mq.connect("quitter").resumed
    eventually(lambda: mq.stats()["bytes"] == 0)
    stats = mq.stats()
    assert (stats["queued"], stats["acked"], stats["drops"]) == (0, count, {"purged": count})
    mq.daemon.stop(signal.SIGTERM)
    assert (verified := mq.daemon.run("verify")).returncode == 0, verified


def test_more_sessions_than_stay_in_memory_each_get_their_message(broker):
    mq = broker()
    for number in range(1100):
        device = mq.resume(f"d{number}")
        device.subscribe("all")
        device.close()
    eventually(lambda: mq.stats()["connected"] == 0)
    pub = mq.connect()
    pub.publish("all", "1")
    pub.publish("all", "2")
    assert (mq.stats()["queued"], len(mq.stats()["clients"])) == (2200, 100)
    mq.daemon.restart()
    assert mq.resume("d0").drain(2) == mq.resume("d1099").drain(2) == ["1", "2"]


def test_a_session_expires_and_a_config_without_mqtt_deletes_none(broker):
    mq = broker({"MaxSessionExpiry": "1h"})
    assert mq.resume("kept", SessionExpiryInterval=9999).told["SessionExpiryInterval"] == 3600
    mq.resume("brief", SessionExpiryInterval=1).leave()
    eventually(lambda: list(mq.stats()["clients"]) == ["kept"])
    listener = mq.daemon.settings.pop("Mqtt")
    mq.daemon.restart().settings["Mqtt"] = listener
    mq.daemon.restart()
    assert (mq.resume("kept").resumed, mq.resume("brief").resumed) == (1, 0)


def test_wills_survive_a_kill_unless_their_client_leaves_or_returns(broker):
    mq = broker()
    sub = mq.resume("sub")
    sub.subscribe("wills")
    sub.leave()
    mq.connect("polite", will=("wills", "polite", {})).leave()
    mq.resume("back", will=("wills", "back", {"WillDelayInterval": 500})).close()
    mq.resume("late", will=("wills", "late", {"WillDelayInterval": 2})).close()
    mq.connect("live", will=("wills", "live", {}))
    mq.daemon.restart()
    mq.resume("back").leave()
    mq.connect("back")
    assert sorted(mq.resume("sub").drain(2)) == ["late", "live"]


def test_silence_ends_a_connection_and_publishes_its_will_and_a_stop_is_announced(broker):
    mq = broker({"MaxKeepAlive": "1s"})
    sub = mq.connect("sub", version=4)
    sub.subscribe("wills")
    silent = mq.connect(will=("wills", "gone", {}))
    assert (silent.told["ServerKeepAlive"], silent.dismissal()) == (1, 0x8D)
    assert sub.drain(1) == ["gone"]
    mq.daemon.settings["Mqtt"].pop("MaxKeepAlive")
    mq.daemon.restart()
    last = mq.connect()
    assert (mq.daemon.stop(signal.SIGTERM), last.dismissal()) == (0, 0x8B)


def test_a_failed_write_is_never_acknowledged_and_sessions_go_on_from_the_store(broker):
    mq = broker()
    sub, pub, pid = mq.resume("sub"), mq.connect(), mq.daemon.process.pid
    sub.subscribe("a")
    pub.publish("a", "before")
    before = sub.take()
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (100_000, limits[1]))
    pub.send(publish_packet("a", "x" * 200_000))
    assert (pub.dismissal(), sub.dismissal()) == (0x80, 0x80)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)
    eventually(lambda: mq.resume("pub").reason == 0)
    sub = mq.resume("sub")
    assert sub.take() == before._replace(dup=1)
    mq.connect().publish("a", "after")
    assert sub.drain(1) == ["after"]


def test_packet_ids_wrap_around_one_that_is_still_in_flight(broker):
    mq = broker({"MaxInFlight": 5000})
    sub, count = mq.connect(version=4), 66_000
    sub.subscribe("t")
    mq.daemon.connect().publish(*[""] * count)
    held = sub.take()
    for start in range(1, count, 1000):
        ids = [sub.take().id for _ in range(start, min(start + 1000, count))]
        assert not {0, held.id} & set(ids)
        sub.send(b"".join(b"\x40\2" + id.to_bytes(2) for id in ids))
    sub.ping()
    assert (mq.stats()["acked"], mq.stats()["queued"]) == (count - 1, 1)


def test_a_message_that_the_client_refuses_is_dropped(broker):
    mq = broker()
    sub, pub = mq.resume("sub"), mq.connect()
    sub.subscribe("a", 2)
    for qos, answer in ((1, PUBACK), (2, PUBREC)):
        pub.publish("a", "x", qos)
        sub.send(bytes([answer, 3]) + sub.take().id.to_bytes(2) + b"\x80")
    sub.ping()
    mq.resume("sub").ping()
    assert mq.stats()["drops"] == {"refused": 2}
