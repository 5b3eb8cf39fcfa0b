"""Tests what a small gateway meets: a full store, odd messages, old devices, and its operator."""

import json
import shutil
import subprocess

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client

from tests.mqtt.device import OPEN, PUBCOMP, PUBREL, connect_packet, publish_packet
from tests.network_rig import PASSWORD, user
from tests.rig import PATIENCE_S, eventually, unused_port

FULL = {"MinFreeBytes": "100TiB"}


def test_on_a_full_disk_qos_0_still_reaches_those_who_are_connected(broker):
    mq = broker(**FULL)
    panel, absent, pub = mq.connect(), mq.resume("absent"), mq.connect()
    for device in (panel, absent):
        device.subscribe("#")
    absent.leave()
    pub.publish("alarm", "plain", 0)
    pub.publish("alarm", "retained", 0, retain=True)
    pub.publish("alarm", "expiring", 0, MessageExpiryInterval=60)
    pub.publish("t/declared", "x" * 300_000, 0)
    assert panel.drain(4) == ["plain", "retained", "expiring", "x" * 300_000]
    assert pub.publish("alarm", "must be stored") == 0x97
    stats = mq.stats()
    assert (stats["drops"], stats["bytes"], mq.daemon.counts()["enqueued"]) == ({"no_room": 4}, 0, 0)


def test_on_a_full_disk_a_publish_that_nobody_would_hold_is_acknowledged(broker):
    mq = broker(**FULL)
    panel, pub = mq.connect(), mq.connect(version=4)
    panel.subscribe("alarm", 0)
    assert (pub.publish("alarm", "fire"), pub.publish("unheard", "x"), panel.drain(1)) == (0, 0, ["fire"])


def test_a_full_topic_does_not_stop_live_qos_0(broker):
    mq = broker(topic={"MaxQueued": 1})
    panel, pub = mq.connect(), mq.connect()
    panel.subscribe("t/#")
    for payload in "abc":
        pub.publish("t/x", payload, 0)
    assert (panel.drain(3), mq.daemon.counts()["ready"]) == (["a", "b", "c"], 1)


ODD = [
    {"Tags": {"error": "line 1\nline 2", "tab\t": "\x00\x7f\x85\ufdd0\uffff\ufeff"}},
    {"Tags": {"": ""}},
    {"Tags": {"$content-type": "a\nb", "$response-topic": "a\rb", "$correlation-data": ""}},
    {"Tags": {"$content-type": "", "$response-topic": "a/#", "$correlation-data": "?"}},
    {"Tags": {"$user-properties": '[["a", "\\n"], ["b", "\\ud800"]]'}},
    {"Tags": {"$user-properties": '[["a", "\\n"]]'}},
    {"Tags": {"$payload-format": "1"}, "Encoding": "base64", "Payload": "/w=="},
    {"RouteKey": "a\nb\ufeff"},
]


def test_a_tag_that_is_no_fit_property_is_mended(broker):
    mq = broker()
    sub = mq.connect()
    sub.subscribe("t/#", 0)
    mq.daemon.connect().publish(*({"Payload": "x", **fields} for fields in ODD))
    properties = [sub.take().properties for _ in ODD]
    assert properties[0]["UserProperty"] == [("error", "line 1\ufffdline 2"), ("tab\ufffd", "\ufffd" * 6)]
    assert properties[6] == {"UserProperty": [("$payload-format", "1")]}


@pytest.mark.skipif(not shutil.which("mosquitto_sub"), reason="needs the package mosquitto-clients")
def test_nothing_that_a_frame_holds_makes_libmosquitto_hang_up(broker):
    mq = broker()
    absent = mq.resume("panel")
    absent.subscribe("t/#")
    absent.leave()
    mq.daemon.connect().publish(*({"Payload": "x", **fields} for fields in ODD), "the end")
    words = f"-h 127.0.0.1 -p {mq.port} -V 5 -q 1 -c -i panel -t t/# -C {len(ODD) + 1} -W 10".split()
    assert subprocess.run(["mosquitto_sub", *words], capture_output=True).stdout.endswith(b"the end\n")


def test_a_forbidden_publish_closes_3_1_1_and_the_log_names_the_way_out(broker):
    mq = broker(Anonymous={"Publish": ["ok"]})
    sensor = mq.connect("sensor", version=4)
    sensor.send(publish_packet("other", "x", version=4))
    assert sensor.read() is None
    assert mq.connect(version=4, will=("other", "x", {})).reason == 5
    assert mq.daemon.log().count("with `WhenDenied: drop`") == 2


def test_when_denied_drop_acknowledges_drops_and_counts_but_not_for_lack_of_room(broker):
    rights = {"Publish": ["ok", "t"], "Subscribe": ["#"]}
    mq = broker({"WhenDenied": "drop"}, Anonymous=rights, topic={"MaxQueued": 1})
    panel, sensor = mq.connect(), mq.connect(version=4, will=("other", "will", {}))
    panel.subscribe("#")
    assert (sensor.publish("other", "no"), sensor.publish("other", "no", 2)) == (0, 0)
    sensor.answer(PUBREL, 1)
    sensor.expect(PUBCOMP)
    sensor.publish("t", "yes")
    sensor.send(publish_packet("t", "no room", version=4))
    assert sensor.read() is None
    assert (panel.drain(1), panel.publish("other", "no")) == (["yes"], 0x87)
    assert mq.stats()["refused"] == {"not_authorized": 4, "quota_exceeded": 1}
    assert "dropped (WhenDenied: drop)" in mq.daemon.log()


def test_without_queue_qos0_an_absent_session_gets_only_higher_ones_also_after_a_restart(broker):
    mq = broker()
    relay = mq.resume("relay")
    relay.subscribe("a")
    mq.daemon.settings["Mqtt"]["QueueQos0"] = False
    mq.daemon.restart()
    pub = mq.connect()
    pub.publish("a", "stale", 0)
    pub.publish("a", "kept")
    relay = mq.resume("relay")
    pub.publish("a", "live", 0)
    assert relay.drain(2) == ["kept", "live"]


def test_where_listeners_differ_in_queue_qos0_a_session_follows_its_own(broker):
    mq = broker()
    strict = {"Listen": f"127.0.0.1:{(port := unused_port())}", "QueueQos0": False}
    mq.daemon.settings["Mqtt"] = [mq.daemon.settings["Mqtt"], strict]
    mq.daemon.restart()
    mq.resume("usual").subscribe("a")
    mq.port = port
    mq.resume("strict").subscribe("a")
    mq.daemon.restart()
    mq.connect().publish("a", "x", 0)
    assert [mq.stats()["clients"][client_id]["ready"] for client_id in ("usual", "strict")] == [1, 0]


def test_a_client_that_says_it_is_a_bridge_gets_neither_its_own_messages_nor_a_refusal_of_its_state(broker):
    mq, state = broker(), "$SYS/broker/connection/edge/state"
    hello = bytearray(connect_packet("edge", 4, will=(state, "0", {})))
    hello[8] |= 0x80
    (edge := mq.dial()).send(hello)
    edge.version = 4
    assert (edge.hear_connack().reason, edge.subscribe("#")) == (0, 1)
    assert (edge.publish(state, "1", retain=True), edge.publish("a", "own")) == (0, 0)
    mq.connect().publish("a", "other", retain=True)
    message = edge.take()
    assert (message.payload, message.retain) == (b"other", 1)
    assert mq.connect("other").publish(state, "1") == 0x87
    assert mq.stats()["refused"] == {"not_authorized": 1}


def test_mqtt_on_websocket_works_at_any_path_and_a_wrong_one_is_logged(serve):
    daemon = serve(Http={"Listen": f"127.0.0.1:{(port := unused_port())}"}, Anonymous=OPEN)

    def connects(path, **headers):
        client = Client(CallbackAPIVersion.VERSION2, transport="websockets")
        client.ws_set_options(path, headers)
        try:
            client.connect("127.0.0.1", port)
        except ConnectionError:
            return False
        eventually(lambda: client.loop(0.05) or client.is_connected())
        return client.is_connected() and not client.disconnect()

    assert all(map(connects, ("/", "/mqtt", "/ws", "/a/b?c=d")))
    assert not connects("/", **{"Sec-Websocket-Protocol": "other"})
    assert not connects("/", Origin="https://elsewhere.example")
    assert daemon.log().count("refused a WebSocket from 127.0.0.1 at '/'") == 2


def test_the_log_has_connects_and_why_each_ended_but_a_storm_does_not_flood_it(broker):
    mq = broker(Users=[user("ann", **OPEN)])
    mq.connect("polite", login=("ann", PASSWORD), keep_alive=60).leave()
    mq.connect("lost").close()
    mq.connect("twin"), mq.connect("twin")
    for line in (
        "'polite' of user 'ann' at 127.0.0.1 connected: MQTT 5, keep-alive 60s, new session",
        "'polite' of user 'ann' at 127.0.0.1 disconnected: it sent DISCONNECT",
        "disconnected: its connection ended without a DISCONNECT",
        "disconnected: another connection has this client id",
    ):
        eventually(lambda line=line: line in mq.daemon.log(), PATIENCE_S)
    for number in range(300):
        mq.connect(f"storm{number}").leave()
    assert len(mq.daemon.log().splitlines()) < 150


def test_ppmq_sessions_lists_the_fullest_first_and_ends_one(broker):
    mq = broker()
    panel, tablet = mq.connect("panel"), mq.resume("tablet")
    tablet.subscribe("cam/#")
    tablet.leave()
    panel.publish("cam/door", "x" * 5000)
    _, first, second = mq.daemon.run("sessions").stdout.decode().splitlines()
    assert first.split()[:3] + first.split()[4:7] == ["tablet", "$anonymous", "away", "1", "5.0", "kB"]
    assert (first.split()[-1], second.split()[:3]) == ("cam/#", ["panel", "$anonymous", "connected"])
    page = mq.daemon.ask(command="SESSIONS", limit=1)
    assert [*page["sessions"], *mq.daemon.ask(command="SESSIONS", after=page["next"])["sessions"]] == [
        "panel",
        "tablet",
    ]
    assert mq.daemon.run("sessions", "end", "tablet").stdout == b"tablet: ended, with 1 message\n"
    assert json.loads(mq.daemon.run("sessions", "--json", "end", "panel").stdout)["purged"] == 0
    assert panel.dismissal() == 0x98
    assert b"no MQTT session 'tablet'" in mq.daemon.run("sessions", "end", "tablet").stderr
    mq.daemon.restart()
    assert (mq.stats()["sessions"], mq.stats()["bytes"]) == (0, 0)
