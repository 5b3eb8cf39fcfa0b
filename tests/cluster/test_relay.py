"""Tests the clients of a follower. These tests share one pair of nodes, with TLS between them."""

import getpass
import json
import os
import signal
import socket
from contextlib import closing

import pytest

from tests.cluster.rig import Cluster, fetch
from tests.http.conftest import Socket
from tests.network_rig import EVERYONE, code, dial, logged_in, port_of, user
from tests.rig import Peer, eventually, payloads
from tests.servers import server

ADMIN = {**EVERYONE, "Subscribe": ["#", "$control"], "Subscribers": ["#"], "Admin": True}


@pytest.fixture(scope="module")
def pair(etcd, authority):
    config = {
        "tls": {**authority.tls, "ClientCa": authority.ca},
        "AutoCreate": True,
        "Users": [user("ann", **ADMIN)],
        "Anonymous": {"Publish": ["open/#"], "Subscribe": ["open/#"], "Monitor": True},
        "Limits": {"FrameTime": "20s"},
    }
    keys = {"Lease": "1m", "Ca": authority.ca}
    with closing(Cluster(etcd, server("postgresql").url(), keys, **config)) as cluster:
        yield cluster.form("ab")


@pytest.fixture
def tcp(pair, authority):
    with closing(Peer(dial(port_of(pair[1]), authority.context(authority.client), "127.0.0.9"))) as peer:
        yield peer


def test_what_a_follower_takes_is_delivered_by_the_leader_and_the_other_way_round(pair):
    for topic, (giver, taker) in {"down": pair, "up": pair[::-1]}.items():
        subscriber = taker.connect().subscribe(topic, topic)
        assert giver.connect().publish("one", topic=topic)["offsets"] == [1]
        assert payloads(subscriber.drain()) == ["one"]


def test_a_network_client_has_its_own_rights_and_address(pair, tcp):
    assert [code(tcp.publish("x", topic=topic)) for topic in ("open", "shut")] == ["ok", "denied"]
    assert code(tcp.ask(command="AUTH", user="ann", password="wrong")) == "denied"
    assert "failed login from 127.0.0.9 as user 'ann'" in pair[0].log()
    logged_in(tcp, "ann").subscribe("shut", "s").publish({"Key": "k", "Payload": "x"}, topic="shut")
    tcp.take()
    [held] = tcp.ok(command="WHY", topic="shut", keys=["k"])["subscribers"]["s"]["messages"]
    assert held["worker"] == "ann at 127.0.0.9 on b"


def test_a_unix_client_is_limited_by_its_account(pair):
    leader, follower = pair
    limited = follower.connect()
    assert code(limited.publish("x", topic="mine")) == "ok"
    users = leader.settings["Users"]
    for account in (getpass.getuser(), str(os.getuid())):
        leader.settings["Users"] = [*users, {"Name": "me", "UnixUser": account, "Publish": ["mine"]}]
        leader.write_config()
        leader.process.send_signal(signal.SIGHUP)
        eventually(lambda: code(limited.publish("x", topic="theirs")) == "denied")
        assert [code(follower.connect().publish("x", topic=t)) for t in ("mine", "theirs")] == [
            "ok",
            "denied",
        ]
        leader.settings["Users"] = users
        leader.write_config()
        leader.process.send_signal(signal.SIGHUP)
        eventually(lambda: code(limited.publish("x", topic="theirs")) == "ok")


def test_a_producer_that_writes_and_leaves_loses_nothing(pair):
    frame = json.dumps({"topic": "hasty", "messages": [{"Payload": "x" * 1000}] * 100}).encode()
    for _ in range(10):
        with socket.socket(socket.AF_UNIX) as sock:
            sock.connect(pair[1].socket)
            sock.sendall(frame * 3)
    watcher = pair[0].connect()
    eventually(lambda: watcher.ok(command="STATS")["topics"].get("hasty", {}).get("offset") == 3000)


def test_a_client_that_ends_its_half_still_gets_its_reply(pair):
    peer = pair[1].connect()
    peer.send(id=1, topic="half", messages=[{"Payload": "x" * 3_000_000}])
    peer.sock.shutdown(socket.SHUT_WR)
    assert (peer.read()["offsets"], peer.read()) == ([1], None)


def test_the_error_that_ends_a_connection_reaches_the_client(tcp):
    tcp.sock.sendall(b"{]")
    assert (code(tcp.read()), tcp.read()) == ("invalid", None)


def test_a_subscriber_that_does_not_read_holds_back_the_leader_and_fills_no_follower(pair):
    leader, follower = pair
    leader.ask(command="DECLARE", subscriber="slow", options={"MaxInFlight": 1000, "BatchSize": 1})
    publisher, stalled = leader.connect(), follower.connect().subscribe("big", "slow", max_in_flight=1000)
    for _ in range(30):
        publisher.publish("x" * (1 << 20), topic="big")
    assert follower.ask(topic="other", messages=[{"Payload": "x"}])["ok"]
    assert leader.counts("big", "slow")["ready"] > 0
    assert [m["Offset"] for _ in range(30) for m in stalled.take()] == list(range(1, 31))


def test_websockets_and_mqtt_are_relayed(pair):
    leader, follower = pair
    with closing(Socket(dial(port_of(follower, "Http")), "127.0.0.1", {})) as page:
        page.ok(command="WATCH", topic="open")
        near, far = leader.device().connect("near"), follower.device().connect("far")
        near.subscribe("open/#")
        assert (far.publish("open/hall", "21"), far.publish("shut", "x")) == (0, 0x87)
        assert near.drain(1) == payloads(page.take()) == ["21"]


def test_an_mqtt_client_on_a_websocket_is_relayed_with_its_will(pair):
    from paho.mqtt.client import CallbackAPIVersion, Client

    near = pair[0].device().connect("mourner")
    near.subscribe("open/wills")
    far = Client(CallbackAPIVersion.VERSION2, transport="websockets")
    far.will_set("open/wills", "gone", qos=1)
    far.connect("127.0.0.1", port_of(pair[1], "Http"))
    eventually(lambda: far.loop(0.05) == 0 and far.is_connected())
    far.socket().close()
    assert near.drain(1) == ["gone"]


def test_presence_and_control_span_the_nodes(pair):
    near, far = peers = [node.connect() for node in pair]
    near.ok(command="WATCH", topic="room", presence=True, info="near")
    assert [c["info"] for c in far.ok(command="WATCH", topic="room", presence=True)["clients"]] == ["near"]
    assert "join" in near.next_frame()
    for peer in peers:
        peer.ok(command="WATCH", topic="$control")
    for node in ("a", "b", None):
        far.ok(command="CONTROL", payload=node or "all", node=node)
    assert [payloads(peer.take() + peer.take()) for peer in peers] == [["a", "all"], ["b", "all"]]
    assert far.ask(command="CONTROL", payload="", node="c")["error"]["message"].endswith("only 'a', 'b'")
    far.close()
    assert "leave" in near.next_frame()


def test_status_lists_the_nodes_and_only_the_leader_has_metrics_of_queues(pair):
    leader, follower = pair
    rows = [line.split()[:3] for line in follower.run("status").stdout.decode().splitlines()]
    for node, role in zip(pair, ("leader", "follower"), strict=True):
        assert [node.name, node.settings["Tcp"]["Listen"], role] in rows
    assert [(node.gauge("leader"), node.gauge("serving")) for node in pair] == [(1, 1), (0, 1)]
    assert ["ppmq_queue_messages" in node.get("/metrics")[1] for node in pair] == [True, False]
    assert json.loads(follower.get("/stats")[1])["cluster"]["node"] == leader.name


def test_a_follower_reloads_its_own_listeners_on_sighup(pair):
    follower = pair[1]
    follower.settings["Mqtt"]["ReceiveMaximum"] = 7
    follower.write_config()
    follower.process.send_signal(signal.SIGHUP)
    eventually(lambda: "reloaded" in follower.log())
    assert [node.device().connect("").told["ReceiveMaximum"] for node in pair] == [1000, 7]


def test_a_follower_passes_http_publishes_to_the_leader_with_the_users_rights(cluster):
    a, b = cluster(Anonymous={"Publish": ["t/#"], "Deny": ["t/secret"], "Monitor": True}).form("ab")
    url = f"http://{b.settings['Http']['Listen']}/topics/t"
    assert [fetch(url + query, "x" * 500_000)[0] for query in ("", "?route_key=secret")] == [200, 401]
    assert json.loads(b.get("/stats")[1])["topics"]["t"]["subscribers"]["s"]["ready"] == 1
    assert payloads(a.connect().subscribe().drain()) == [json.dumps("x" * 500_000)]
