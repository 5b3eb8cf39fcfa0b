"""Tests logins, permissions, caps and bad packets."""

import pytest
from scramp import ScramClient

from ppmq.config.listeners import MqttSettings
from tests.mqtt.device import AUTH, OPEN, connect_packet, packed, packet, publish_packet, text, unpacked
from tests.network_rig import MIB, PASSWORD, memory_bytes, user

SCRAM = "SCRAM-SHA-256"
ANN, BOB = ("ann", PASSWORD), ("bob", PASSWORD)


def test_passwords_and_permissions_hold_for_each_address(broker):
    ann = user("ann", Publish=["#", "$own/#"], Subscribe=["#", "$own/#"])
    bob = user("bob", Publish=["bob/#"], Subscribe=["a/#"], Deny=["a/secret"])
    mq = broker(Anonymous=None, Users=[ann, bob])
    logins = [{}, {"login": ("ann", "wrong")}, {"login": ("eve", PASSWORD)}]
    assert [mq.connect(**login).reason for login in logins] == [0x87, 0x86, 0x86]
    assert [mq.connect(version=4, **login).reason for login in logins] == [5, 4, 4]
    assert mq.connect(login=BOB, will=("a/b", "x", {})).reason == 0x87
    pub, sub = mq.connect("ann", login=ANN), mq.resume("bob", login=BOB)
    pub.publish("a/secret", "retained", retain=True)
    assert [sub.subscribe(filter) for filter in ("#", "b", "a/secret", "$own/#")] == [1, 0x87, 0x80, 0x87]
    assert (sub.publish("a/b", "x"), pub.publish("$other", "x")) == (0x87, 0x87)
    pub.subscribe("+/x")
    for name in ("a/secret", "b", "$own/x", "a/open"):
        pub.publish(name, name)
    assert sub.drain(1) == ["a/open"]
    pub.ping()
    assert mq.connect("bob", login=ANN).reason == 0x87
    sub.ping()


def test_a_reload_reaches_what_is_queued_and_who_is_connected(broker):
    mq = broker(Users=[user("ann", **OPEN), user("bob", **OPEN)])
    ann, bob = mq.resume("ann", login=ANN), mq.connect(login=BOB)
    ann.subscribe("#")
    ann.leave()
    for name in "ab":
        bob.publish(name, name)
    mq.daemon.settings["Users"] = [user("ann", Subscribe=["b"])]
    mq.daemon.write_config()
    mq.daemon.connect().ok(command="RELOAD")
    assert bob.dismissal() == 0x87
    assert mq.resume("ann", login=ANN).drain(1) == ["b"]
    assert mq.stats()["drops"] == {"denied": 1}


def test_large_packets_that_end_their_connections_leave_nothing_in_memory(broker):
    mq = broker()
    before_bytes = memory_bytes(mq.daemon)
    for _ in range(20):
        device = mq.connect()
        device.sock.sendall(publish_packet("a/#", "x" * 2 * MIB))
        assert device.dismissal() == 0x90
    assert memory_bytes(mq.daemon) - before_bytes < 30 * MIB


def prove(device, name, password, again=False):
    """Leaves the daemon's last answer unread."""
    scram = ScramClient([SCRAM], name, password)
    first = {"AuthenticationMethod": SCRAM, "AuthenticationData": scram.get_client_first().encode()}
    device.send(packet(AUTH, b"\x19" + packed(15, **first)) if again else connect_packet("", **first))
    challenge = device.expect(AUTH)
    assert challenge[0] == 0x18
    scram.set_server_first(unpacked(15, challenge[1:])[0]["AuthenticationData"].decode())
    final = packed(15, AuthenticationMethod=SCRAM, AuthenticationData=scram.get_client_final().encode())
    device.send(packet(AUTH, b"\x18" + final))
    return scram


def test_scram_logs_in_and_reauthenticates_the_same_user(broker):
    mq = broker(Anonymous=None, Users=[user("ann", **OPEN), user("bob")])
    device = mq.dial()
    prove(device, *ANN).set_server_final(device.hear_connack().told["AuthenticationData"].decode())
    scram, success = prove(device, *ANN, again=True), device.expect(AUTH)
    scram.set_server_final(unpacked(15, success[1:])[0]["AuthenticationData"].decode())
    assert (success[0], device.publish("a", "x")) == (0, 0)
    prove(device, *BOB, again=True)
    assert device.dismissal() == 0x87
    for login in (("ann", "wrong"), ("eve", PASSWORD)):
        prove(device := mq.dial(), *login)
        assert device.hear_connack().reason == 0x87
    assert mq.connect(AuthenticationMethod="PLAIN").reason == 0x8C
    for data in (b"\xff", b"n,,", b"x,y,z", b"n,,n=a", b"p=,,n=a,r=b", b"n,,n=,r=\0"):
        assert mq.connect(AuthenticationMethod=SCRAM, AuthenticationData=data).reason == 0x87


def test_each_user_has_its_own_caps(broker):
    mq = broker(Users=[user("ann", **OPEN)], Limits={"Sessions": 1, "Retained": 1, "Subscriptions": 1})
    mq.resume("one").publish("a", "1", retain=True)
    mq.daemon.restart()
    assert mq.connect("two").reason == 0x97
    for device, name in ((mq.resume("one"), "a"), (mq.connect(login=ANN), "t/b")):
        assert [device.publish(where, "2", retain=True) for where in (name, name, "c")] == [0, 0, 0x97]
        assert [device.subscribe(filter) for filter in "xxy"] == [1, 1, 0x97]
    assert (device.publish("t/b", "", retain=True), device.publish("c", "3", retain=True)) == (0, 0)


BAD = [
    (packet(0x00), 0x81),
    (packet(0x36, text("a") + b"\0\1\0"), 0x81),
    (packet(0x30, text(b"\xff") + b"\0"), 0x81),
    (packet(0x30, b"\0\x09a"), 0x81),
    (packet(0x80, b"\0\1\0" + text("a") + b"\0"), 0x81),
    (packet(0xC0, b"x"), 0x81),
    (b"\x30\xff\xff\xff\xff\x01", 0x81),
    (b"\x30\xff\xff\xff\x7f", 0x95),
    (connect_packet("again"), 0x82),
    (packet(0x82, b"\0\1\0"), 0x82),
    (packet(0xE0, b"\0" + packed(14, SessionExpiryInterval=5)), 0x82),
    (packet(AUTH), 0x82),
    (publish_packet("", "x", TopicAlias=1), 0x82),
    (publish_packet("a", "x", id=0), 0x82),
    (publish_packet("a/+", "x"), 0x90),
    (publish_packet("a", "x", TopicAlias=65), 0x94),
]


def test_a_bad_packet_closes_only_its_own_connection_with_its_reason(broker):
    mq = broker({"ReceiveMaximum": 2})
    bystander = mq.connect()
    bystander.subscribe("before")
    for data, reason in BAD:
        device = mq.connect()
        device.send(publish_packet("before", "x", 0) + data)
        assert (data, device.dismissal()) == (data, reason)
    assert len(bystander.drain(len(BAD))) == len(BAD)
    assert bystander.publish("a", b"\xff", PayloadFormatIndicator=1) == 0x99
    assert bystander.publish("a\n", "x") == 0x90
    for id in (1, 2):
        bystander.publish("a", "x", 2, id=id)
    bystander.send(publish_packet("a", "x", 2, id=3))
    assert bystander.dismissal() == 0x93


def test_a_connection_without_a_proper_connect_is_closed(broker):
    mq = broker(Limits={"FrameTime": "1s"})
    silent, half = mq.dial(), mq.connect()
    half.send(b"\x30\x10")
    for data in (b"GET / HTTP/1.1\r\n", b"\x10\xff\xff\x7f", packet(0x10, text("QTTM") + b"\4")):
        (device := mq.dial()).send(data)
        assert device.read() is None
    (device := mq.dial()).send(packet(0x10, text("MQIsdp") + b"\3"))
    assert device.expect(0x20) == b"\0\1"
    assert (mq.connect(version=4, clean=False).reason, mq.connect("x" * 256).reason) == (2, 0x85)
    assert (silent.read(), half.dismissal()) == (None, 0x80)


@pytest.mark.parametrize("key", ["ReceiveMaximum", "MaxInFlight"])
def test_a_window_past_the_packet_ids_is_a_config_error(key):
    field = {"ReceiveMaximum": "receive_maximum", "MaxInFlight": "max_in_flight"}[key]
    with pytest.raises(ValueError, match=key):
        MqttSettings(":1883", **{field: 65536})


def test_a_refusal_closes_3_1_1_also_if_a_publish_at_qos_0_follows(broker):
    mq = broker(Subscribers=[{"Name": "s"}], Topics=[{"Name": "t", "Subscribers": "s", "MaxQueued": 1}])
    pub = mq.connect(version=4)
    pub.publish("t", "fills it")
    refused, other = publish_packet("t", "x", version=4), publish_packet("other", "y", 0, version=4)
    pub.send(refused + other + packet(0xC0))
    assert pub.read() is None


@pytest.mark.parametrize("version", [4, 5])
def test_a_filter_that_is_not_well_formed_closes_the_connection(broker, version):
    mq = broker()
    head = b"\0\1" + b"\0" * (version == 5)
    for filter in ("", "a/#/b", "a+", "$share/g", "$share/+/a", "$share/g/"):
        for sent in (packet(0x82, head + text(filter) + b"\0"), packet(0xA2, head + text(filter))):
            device = mq.connect(version=version)
            device.send(sent)
            assert device.dismissal() == 0x82 if version == 5 else device.read() is None
    assert mq.connect(version=version).subscribe("a/" * 32) == (0x8F if version == 5 else 0x80)


def test_a_client_that_has_no_room_for_its_connack_is_refused_and_takes_no_session(broker):
    mq = broker()
    first = mq.connect("id")
    assert mq.connect("id", MaximumPacketSize=10).reason == 0x83
    first.ping()


@pytest.mark.parametrize("when_full", ["drop", "reject"])
@pytest.mark.parametrize(
    ("payload", "properties"),
    [("21.5", {"UserProperty": ("note", "v" * 2000)}), ("\x01" * 400, {}), (b"\xff" * 2000, {})],
    ids=["properties", "escapes", "base64"],
)
def test_max_bytes_counts_all_that_a_message_stores(broker, when_full, payload, properties):
    topic = {"Name": "t", "Subscribers": ["s"], "MaxBytes": "64KiB", "WhenFull": when_full}
    mq = broker(Topics=[topic], Subscribers=[{"Name": "s"}])
    device = mq.connect()
    for _ in range(60):
        device.publish("t/x", payload, **properties)
    assert 32 << 10 < mq.daemon.ask(command="STATS")["topics"]["t"]["bytes"] <= 64 << 10
