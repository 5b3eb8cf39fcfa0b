"""Time in which the daemon waits for its disk counts neither against its clients nor against its health."""

import asyncio
import socket
import sys
from contextlib import closing, contextmanager

import pytest

from ppmq.config.listeners import MqttSettings
from ppmq.config.users import Rights
from ppmq.daemon.listening_clock import ListeningClock
from ppmq.daemon.mqtt.connection import MqttConnection
from ppmq.daemon.net.socket_layer import SocketLayer
from ppmq.protocol.limits import SECOND_NS, Limits
from tests.engine.harness import HandClock, one_queue
from tests.network_rig import dial, port_of
from tests.rig import PATIENCE_S, Daemon, eventually, unused_port

QUEUE = {"topic": "t", "subscriber": "s"}

# This daemon's commits wait for as long as the file `hold` is beside its config.
HELD_DAEMON = """
import os, pathlib, runpy, time
from ppmq.engine.core.write_batch import WriteBatch
folder, commit = pathlib.Path(os.environ["PPMQ_CONFIG"]).parent, WriteBatch.commit
def held(*call):
    while (folder / "hold").exists():
        (folder / "held").touch()
        time.sleep(0.05)
    commit(*call)
WriteBatch.commit = held
runpy.run_module("ppmq", run_name="__main__")
"""


def stall(rig, times=1):
    rig.store.sync_s = 60
    for _ in range(times):
        rig.connect().ok(command="FINISH", claim="other", holder="h", **QUEUE)
    rig.store.sync_s = 0


def with_a_job(in_process):
    rig = in_process(one_queue({"AckRetry": "1s", "MaxAttempts": 1}))
    worker = rig.connect()
    worker.ok(command="SUBSCRIBE", **QUEUE)
    worker.publish("job")
    assert worker.take()
    return rig, worker


def test_an_ack_and_an_extension_are_in_time_after_slow_syncs(in_process):
    rig, worker = with_a_job(in_process)
    stall(rig, 3)
    worker.ok(command="EXTEND", keys=[1], timeout="1s", **QUEUE)
    stall(rig, 8)
    worker.ok(acks=[1], **QUEUE)
    assert (rig.counts()["acked"], rig.counts()["dead"]) == (1, 0)


def test_an_ack_is_in_time_after_a_stall_while_deliveries_are_sent(in_process, monkeypatch):
    rig, worker = with_a_job(in_process)
    with monkeypatch.context() as patch:
        patch.setattr(rig.engine_loop.engine.state.watchers, "dispatch", lambda: rig.clock.tick(60))
        rig.connect().ok()
    rig.connect().ok()
    worker.ok(acks=[1], **QUEUE)
    assert (rig.counts()["acked"], rig.counts()["dead"]) == (1, 0)


def test_a_message_that_is_never_acked_times_out_even_if_every_sync_is_slow(in_process):
    rig, _ = with_a_job(in_process)
    stall(rig, 12)
    assert rig.counts()["dead"] == 1


def test_a_lease_outlasts_a_slow_sync_and_then_runs_out(in_process):
    rig = in_process(one_queue())

    def acquire(holder):
        return rig.connect().ok(command="ACQUIRE", claim="job", holder=holder, ttl="10s", **QUEUE)["state"]

    assert acquire("one") == "acquired"
    stall(rig)
    assert acquire("two") == "busy"
    rig.clock.tick(10)
    assert acquire("two") == "acquired"


def test_a_frame_stays_half_sent_through_a_slow_sync(in_process):
    rig = in_process(one_queue(limits=Limits(frame_time_ns=SECOND_NS // 5)))
    client = rig.connect()
    client.sock.send(b'{"id":7')
    rig.settle()
    stall(rig)
    rig.run(asyncio.sleep(0.21))  # The connection's timer fires first.
    client.sock.send(b"}\n")
    assert client.read() == {"id": 7, "ok": True}


def test_an_mqtt_keep_alive_does_not_run_during_a_slow_sync(in_process):
    listener = MqttSettings(":1883")
    rig = in_process(one_queue(mqtt=(listener,), anonymous=Rights()))
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as device,
    ):
        limits = rig.shared.connection_limits
        rig.attach(server.accept()[0], lambda: SocketLayer(MqttConnection(rig.shared, listener), limits))
        device.sendall(b"\x10\x0d\0\4MQTT\4\2\0\1\0\1d")
        rig.settle()
        assert device.recv(4) == b"\x20\2\0\0"
        stall(rig)
        rig.run(asyncio.sleep(1.51))  # The connection's timer fires first.
        device.sendall(b"\xc0\0")
        rig.settle()
        assert device.recv(2) == b"\xd0\0"


def test_the_clock_never_goes_back():
    real = HandClock()
    clock = ListeningClock(real)
    began_s = clock.now_s()
    clock.stop_listening()
    real.tick(60)
    during_s = clock.now_s()
    clock.resume_listening()
    assert clock.now_s() == during_s == pytest.approx(began_s + 0.1)


def test_the_clock_runs_once_for_each_round_in_which_a_crowd_is_heard():
    real = HandClock()
    clock = ListeningClock(real)
    began_s = clock.now_s()
    clock.note_served([], range(50))
    for number in range(50):
        clock.stop_listening()
        real.tick(0.04)
        clock.note_served([number], [number])  # It has more to say at once.
        clock.resume_listening()
    assert clock.now_s() - began_s == pytest.approx(0.1)
    clock.stop_listening()
    real.tick(0.04)
    clock.resume_listening()
    assert clock.now_s() - began_s == pytest.approx(0.14)


@contextmanager
def in_a_sync(daemon):
    peer = daemon.connect()
    (daemon.folder / "hold").touch()
    peer.send(id=1, topic="t", messages=[{"Payload": "a"}])
    eventually((daemon.folder / "held").exists)
    yield
    (daemon.folder / "hold").unlink()
    assert peer.read()["ok"]


@pytest.mark.parametrize("tls", [False, True])
def test_healthz_answers_during_a_sync_and_other_requests_after_it(authority, tls):
    pytest.importorskip("aiohttp")
    http = {"Listen": f"127.0.0.1:{unused_port()}", **({"Tls": authority.tls} if tls else {})}
    with closing(Daemon(AutoCreate=True, Http=http, Anonymous={"Monitor": True})) as daemon:
        daemon.start([sys.executable, "-c", HELD_DAEMON])

        def get(path):
            with dial(port_of(daemon, "Http"), authority.context() if tls else None) as sock:
                sock.sendall(f"GET {path} HTTP/1.1\r\nHost: {http['Listen']}\r\n\r\n".encode())
                return sock.makefile("rb")

        with in_a_sync(daemon):
            metrics = get("/metrics")
            with get("/healthz") as response:
                assert response.readline() == b"HTTP/1.1 200 OK\r\n"
                assert response.read().endswith(b"\r\n\r\nok\n")
        with metrics:
            assert b"ppmq_" in metrics.read()
        assert "Traceback" not in daemon.log()


def test_the_watchdog_is_fed_during_a_sync(monkeypatch):
    with (
        closing(Daemon(AutoCreate=True)) as daemon,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd,
    ):
        systemd.bind(str(daemon.folder / "notify"))
        systemd.settimeout(PATIENCE_S)
        monkeypatch.setenv("NOTIFY_SOCKET", systemd.getsockname())
        monkeypatch.setenv("WATCHDOG_USEC", "200000")
        daemon.start([sys.executable, "-c", HELD_DAEMON])
        with in_a_sync(daemon):
            systemd.setblocking(False)
            with pytest.raises(BlockingIOError):
                list(iter(lambda: systemd.recv(100), None))
            systemd.settimeout(PATIENCE_S)
            assert [systemd.recv(100) for _ in range(3)] == [b"WATCHDOG=1"] * 3


def test_no_turn_begins_during_a_pause_that_the_store_has_asked_for(in_process):
    rig = in_process(one_queue())
    publisher, now_s, pauses = rig.connect(), rig.engine_loop.loop.time, [0.2]
    rig.settle()
    start_s, rig.store.pause_s = now_s(), lambda: pauses.pop() if pauses else 0
    assert [publisher.publish(payload)["offsets"] for payload in "ab"] == [[1], [2]]
    assert now_s() - start_s > 0.19


def test_a_daemon_that_is_stopping_does_not_pause(in_process):
    rig = in_process(one_queue())
    publisher = rig.connect()
    rig.engine_loop.may_pause, rig.store.pause_s = False, lambda: 3600
    assert [publisher.publish(payload)["offsets"] for payload in "ab"] == [[1], [2]]
