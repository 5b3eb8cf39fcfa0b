"""Tests `ppmq bridge`, against another daemon and against Mosquitto, and Mosquitto's own bridge."""

import getpass
import shutil
import signal
import socket
import subprocess
from contextlib import ExitStack, closing

import pytest

from ppmq.config.bridges import BridgeSettings, BridgeTls
from tests.mqtt.device import DISCONNECT, OPEN, PUBACK, Device, packet, publish_packet
from tests.network_rig import PASSWORD, user
from tests.rig import PATIENCE_S, PPMQ, eventually, unused_port

needs_mosquitto = pytest.mark.skipif(not shutil.which("mosquitto"), reason="needs the package mosquitto")


@pytest.fixture
def spawn(tmp_path):
    with ExitStack() as held:
        log = held.enter_context((tmp_path / "log").open("ab"))

        def start(*command, **options):
            process = held.enter_context(subprocess.Popen(command, stdout=log, stderr=log, **options))
            held.callback(process.kill)
            return process

        start.log = (tmp_path / "log").read_text
        start.bridge = lambda mq, **env: start(*PPMQ, "bridge", env=mq.daemon.env | env)
        yield start
    assert "Traceback" not in start.log(), start.log()


@pytest.fixture
def mosquitto(spawn, tmp_path):
    """Starts Mosquitto on a port, and returns a function that connects a Device to it."""
    with ExitStack() as held:

        def start(port, more=""):
            text = f"listener {port} 127.0.0.1\nallow_anonymous true\nuser {getpass.getuser()}\n{more}"
            (tmp_path / "mosquitto.conf").write_text(text)
            spawn("mosquitto", "-c", tmp_path / "mosquitto.conf")
            with socket.socket() as probe:
                eventually(lambda: probe.connect_ex(("127.0.0.1", port)) == 0)
            return lambda: held.enter_context(closing(Device(port))).connect("")

        yield start


def to(port, **keys):
    return [{"Name": "cloud", "Url": f"mqtt://127.0.0.1:{port}", **keys}]


def state(mq):
    return mq.stats()["bridges"]["cloud"]


def wait_until(mq, **wanted):
    eventually(lambda: state(mq).items() >= wanted.items())


def first_seen(device, last):
    """Take messages up to this one, and return them without repeats."""
    seen = {}
    while last not in seen:
        seen[(message := device.take()).payload.decode()] = None
        device.answer(PUBACK, message.id)
    return list(seen)


def test_a_daemon_with_no_listener_takes_frames_for_its_bridge_on_the_built_in_topic(broker, serve, spawn):
    far = broker()
    reader = far.connect()
    reader.subscribe("s/#")
    near = serve(Bridges=to(far.port, Out=["s/#"]))
    assert near.connect().publish({"Payload": "out", "RouteKey": "s/a"}, topic="$mqtt")["ok"]
    spawn(*PPMQ, "bridge", env=near.env)
    assert reader.take()[:2] == ("s/a", b"out")


def test_all_that_was_confirmed_arrives_in_order_whoever_is_killed(broker, spawn):
    far = broker()
    mq = broker(Bridges=to(far.port, Out=["s/#"]), Limits={"SessionMessages": 10, "SessionBytes": "1KiB"})
    far.resume("reader").subscribe("s/#")
    sent = []

    def publish():
        sent.extend(fresh := [str(len(sent) + number) for number in range(700)])
        assert mq.daemon.connect().publish(
            *({"Payload": p, "RouteKey": "s/a"} for p in fresh), topic="$mqtt"
        )["ok"]

    publish()
    assert b"bridge 'cloud' is not running" in (status := mq.daemon.run("status").stdout)
    assert [b"cloud", b"not", b"running", b"700"] in [line.split()[:4] for line in status.splitlines()]
    process = spawn.bridge(mq)
    for victim in ("bridge", "near", "far"):
        wait_until(mq, state="connected")
        before = state(mq)["acked"]
        publish()
        eventually(lambda before=before: state(mq)["acked"] > before)
        if victim == "bridge":
            process.kill()
            process = spawn.bridge(mq)
        else:
            (mq if victim == "near" else far).daemon.restart()
    assert first_seen(far.resume("reader"), sent[-1]) == sent
    wait_until(mq, ready=0, in_flight=0, dropped=0, bytes=0)
    far.daemon.stop()
    eventually(
        lambda: "cannot connect to 127.0.0.1" in mq.daemon.ask(command="STATS")["trouble"].get("bridges", "")
    )
    process.send_signal(signal.SIGTERM)
    assert process.wait(PATIENCE_S) == 0
    wait_until(mq, state="not_running")


def test_tls_a_secret_properties_and_both_ways_without_an_echo(broker, spawn, authority):
    far = broker({"Tls": {**authority.tls, "ClientCa": authority.ca}}, Users=[user("gate", **OPEN)])
    url, tls = (
        f"mqtts://gate:${{SECRET}}@127.0.0.1:{far.port}",
        {"Ca": authority.ca, "Cert": authority.client},
    )
    mq = broker(Bridges=to(0, Url=url, Tls=tls, Out=["#"], In=["#"]))
    here = mq.connect()
    here.publish("old", "before the bridge runs", retain=True)
    assert b"SECRET is not set" in mq.daemon.run("bridge").stderr
    spawn.bridge(mq, SECRET=PASSWORD)
    wait_until(mq, state="connected", acked=1)
    eventually(lambda: far.stats()["subscriptions"])
    with closing(Device(far.port, authority.context(authority.client))) as there:
        there.connect("").subscribe("#", 0x0D)
        assert there.drain(1) == ["before the bridge runs"]
        here.subscribe("#", 0x2D)
        carried = {"ContentType": "a/b", "ResponseTopic": "r", "CorrelationData": b"\0"}
        for source, target in ((here, there), (there, here)):
            source.publish("a", b"\xff", retain=True, UserProperty=("k", "v"), **carried)
            source.publish("b", "at most once", 0)
            got, zero = target.take(), target.take()
            assert (got.payload, got.retain, got.properties.pop("UserProperty")[0]) == (
                b"\xff",
                1,
                ("k", "v"),
            )
            assert (got.properties, got.qos, zero.qos) == (carried, 1, 0)
        wait_until(mq, in_flight=0)
        here.ping(), there.ping()
    assert PASSWORD not in spawn.log()


def test_no_message_goes_round_a_ring_of_bridges(broker, spawn):
    one = broker(Bridges=to(1, Out=["#"]))
    two = broker(Bridges=to(one.port, Out=["#"]))
    one.daemon.settings["Bridges"] = to(two.port, Out=["#"])
    one.daemon.restart()
    spawn.bridge(one), spawn.bridge(two)
    one.connect().publish("a", "x")
    wait_until(one, enqueued=2, acked=2)
    wait_until(two, enqueued=1, acked=1)


def test_what_the_other_broker_never_takes_is_dropped_and_what_it_has_no_room_for_waits(broker, spawn):
    far = broker(Anonymous={"Publish": ["t/#"]}, topic={"MaxQueued": 2}, Limits={"PayloadBytes": 100})
    mq = broker(Bridges=to(far.port, Out=["#"], In=["cmd"]))
    pub = mq.connect()
    pub.publish("forbidden", "x")
    pub.publish("t/a", "x" * 200)
    for payload in "12345":
        pub.publish("t/a", payload)
    spawn.bridge(mq)
    eventually(lambda: "MaxQueued" in (state(mq)["error"] or ""))
    worker, seen = far.daemon.connect().subscribe(), {}
    while "5" not in seen:
        worker.ack(batch := worker.take())
        seen |= dict.fromkeys(message["Payload"] for message in batch)
    assert list(seen) == list("12345")
    wait_until(mq, refused=2, in_flight=0, error=f"127.0.0.1:{far.port} refuses In 'cmd' (Not authorized)")


def test_a_final_refusal_is_told_by_its_code_and_not_by_its_text(broker, spawn):
    full = {"Name": "Limits.full", "Subscribers": ["s"], "MaxQueued": 1}
    small = {"Name": "small", "Subscribers": ["s"], "MaxBytes": "1KiB"}
    far = broker(Topics=[small, full], Subscribers=[{"Name": "s"}])
    mq = broker(Bridges=to(far.port, Out=["#"]))
    pub = mq.connect()
    for name, payload in [("small", "x" * 2000), ("Limits.full", "1"), ("Limits.full", "2")]:
        pub.publish(name, payload)
    spawn.bridge(mq)
    eventually(lambda: "MaxQueued" in (state(mq)["error"] or ""))
    wait_until(mq, refused=1, in_flight=1)


def test_a_second_process_stands_by(broker, spawn):
    far = broker()
    mq = broker(Bridges=to(far.port, Out=["#"]))
    first = spawn.bridge(mq)
    wait_until(mq, state="connected")
    spawn.bridge(mq)
    eventually(lambda: "is already run by" in spawn.log())
    first.kill()
    first.wait()
    mq.connect().publish("a", "x")
    wait_until(mq, acked=1)


def test_a_bridge_s_backlog_is_its_own_until_an_operator_ends_it(broker):
    bridges = to(1, Out=["a"], MaxBytes="2KiB") + to(1, Name="other", In=["b"])
    mq = broker(Bridges=bridges, Users=[user("boss", Admin=True)])
    assert mq.connect("$bridge/cloud", login=("boss", PASSWORD)).reason == 0x87
    pub = mq.connect()
    for _ in range(3):
        pub.publish("a", "x" * 900)
    del bridges[0]
    mq.daemon.write_config()
    mq.daemon.connect().ok(command="RELOAD")
    pub.publish("a", "after it has left")
    wait_until(mq, state="orphaned", ready=2, dropped=1)
    for name in ("cloud", "other"):
        mq.daemon.connect().ok(command="END", client=f"$bridge/{name}")
    assert (list(mq.stats()["bridges"]), mq.stats()["bytes"]) == (["other"], 0)


@needs_mosquitto
@pytest.mark.parametrize("protocol", ["5", "3.1.1"])
def test_mosquitto_holds_what_comes_in_while_the_bridge_is_away(broker, spawn, mosquitto, protocol):
    connect = mosquitto(port := unused_port())
    mq = broker(Bridges=to(port, Out=["up/#"], In=["down/#"], Protocol=protocol))
    here, there, process = mq.connect(), connect(), spawn.bridge(mq)
    here.subscribe("down/#"), there.subscribe("up/#")
    here.publish("up/a", "up")
    assert there.drain(1) == ["up"]
    process.terminate()
    process.wait(PATIENCE_S)
    there.publish("down/a", "down")
    spawn.bridge(mq)
    assert here.drain(1) == ["down"]
    there.ping()


@needs_mosquitto
def test_mosquitto_s_bridge_works_with_its_default_settings(broker, mosquitto):
    mq = broker()
    there = mosquitto(unused_port(), f"connection up\naddress 127.0.0.1:{mq.port}\ntopic # both 1\n")()
    eventually(lambda: mq.stats()["subscriptions"])
    here = mq.connect()
    here.subscribe("a", 5), there.subscribe("a", 5)
    for source, target in ((there, here), (here, there)):
        source.publish("a", "x")
        assert target.drain(1) == ["x"]
    assert mq.stats()["refused"] == {}


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"url": "http://a:hunter2@b"}, "Url must be like"),
        ({"url": "mqtt://a:hunter2/x@b"}, "Url must be like"),
        ({"url": "mqtt://b:hunter2"}, "Url must be like"),
        ({"url": "mqtt://a:${hunter2@b"}, "a secret is written"),
        ({"tls": BridgeTls()}, "needs a Url that starts with mqtts"),
        ({"outward": ()}, "would carry nothing"),
        ({"outward": ("a/#/b",)}, "has a # before its end"),
        ({"inward": ("+/b",), "protocol": "3.1.1"}, "overlaps Out"),
    ],
)
def test_a_bad_bridge_is_explained_without_its_password(keys, cause):
    with pytest.raises(ValueError, match=cause) as raised:
        BridgeSettings(**{"name": "cloud", "url": "mqtt://host", "outward": ("a/#",), **keys})
    assert "hunter2" not in str(raised.value)


def test_a_bridge_outlives_a_broker_that_hangs_up_right_after_a_message_at_qos_0(broker, spawn):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE_S)
        mq = broker(Bridges=to(listener.getsockname()[1], In=["cmd/#"]))
        process = spawn.bridge(mq)
        with listener.accept()[0] as far:
            far.settimeout(PATIENCE_S)
            assert far.recv(4096)[0] == 0x10  # This is its CONNECT.
            far.sendall(packet(0x20, bytes(3)))
            assert far.recv(4096)[0] == 0x82  # It subscribes once it has reached the daemon too.
            far.sendall(publish_packet("cmd/a", "last", 0) + packet(DISCONNECT, b"\x8b\0"))
            with listener.accept()[0] as again:
                assert again.recv(4096)[0] == 0x10
        assert process.poll() is None


@needs_mosquitto
def test_a_byte_order_mark_in_a_property_does_not_block_a_bridge(broker, spawn, mosquitto):
    there = mosquitto(port := unused_port())()
    there.publish("cmd/a", "marked", retain=True, UserProperty=("k", "\ufeffv"))
    mq = broker(Bridges=to(port, In=["cmd/#"]))
    here = mq.connect()
    here.subscribe("cmd/#")
    spawn.bridge(mq)
    got = here.take()
    assert (got.payload, got.properties["UserProperty"][0]) == (b"marked", ("k", "\ufffdv"))
