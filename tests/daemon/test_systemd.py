import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from ppmq.daemon import systemd
from tests.rig import PATIENCE_S, PPMQ, Daemon, eventually, payloads

ROOT = Path(__file__).parents[2]

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs the package systemd")


@pytest.fixture(params=["path", "abstract"])
def notifications(request, tmp_path_factory, monkeypatch):
    path = str(tmp_path_factory.mktemp("notify") / "socket")
    abstract = request.param == "abstract"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as receiver:
        receiver.bind("\0" + path if abstract else path)
        receiver.settimeout(PATIENCE_S)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" + path if abstract else path)
        yield iter(lambda: receiver.recv(100).decode(), None)


@needs_systemd
def test_the_units_verify_without_a_warning():
    units = [*ROOT.glob("systemd/*.service"), *ROOT.glob("systemd/*.socket")]
    result = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert [unit.name for unit in units if unit.name in result.stderr] == []


@needs_systemd
def test_the_service_is_hardened():
    command = ["systemd-analyze", "security", "--offline=true", "--threshold=20"]
    result = subprocess.run([*command, ROOT / "systemd/ppmq.service"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("name", ["ppmq.service", "ppmq-pipeline@.service", "ppmq-bridge.service"])
def test_restarts_never_reach_the_start_limit(name):
    unit = (ROOT / "systemd" / name).read_text()
    values = {"StartLimitIntervalSec": 10, "StartLimitBurst": 5}  # These are systemd's defaults.
    values |= {key: int(value) for key, value in re.findall(r"^(\w+)=(\d+)s?$", unit, re.MULTILINE)}
    assert values["StartLimitBurst"] * values["RestartSec"] >= values["StartLimitIntervalSec"]


@needs_systemd
def test_the_daemon_serves_the_socket_that_activated_it_and_leaves_its_file():
    with closing(Daemon(AutoCreate=True)) as daemon:
        daemon.start(["systemd-socket-activate", "-l", daemon.socket, "-E", "PPMQ_CONFIG", *PPMQ])
        inode = os.stat(daemon.socket).st_ino
        peer = daemon.connect().subscribe()
        assert peer.publish("hello")["ok"]
        assert payloads(peer.take()) == ["hello"]
        assert daemon.stop(signal.SIGTERM) == 0
        assert os.stat(daemon.socket).st_ino == inode


@needs_systemd
def test_a_socket_of_the_wrong_kind_is_explained():
    with closing(Daemon()) as daemon, socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as client:
        daemon.write_config()
        command = ["systemd-socket-activate", "--datagram", "-l", daemon.socket, "-E", "PPMQ_CONFIG", *PPMQ]
        daemon.process = subprocess.Popen([*command, "serve"], env=daemon.env, stderr=subprocess.PIPE)
        eventually(lambda: client.connect_ex(daemon.socket) == 0)
        client.send(b"wake")
        assert b"needs ListenStream=" in daemon.process.communicate(timeout=PATIENCE_S)[1]
        assert daemon.process.returncode == 1


@needs_systemd
def test_the_example_subscriber_is_started_by_a_message_and_exits_when_idle(serve, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("example") / "socket")
    daemon = serve(subscriber={"Socket": path})
    example = [sys.executable, "-I", "-S", ROOT / "examples/activated_subscriber.py", daemon.socket, "1"]
    for payload in ("first", "second"):
        assert daemon.connect().publish(payload)["ok"]
        command = ["systemd-socket-activate", "-l", path, *example]
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
        assert (result.returncode, result.stdout) == (0, f't "{payload}"\n')
    assert daemon.counts()["acked"] == 2


def test_the_daemon_reports_ready_then_alive_then_stopping(notifications, serve, monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", "100000")
    daemon = serve()
    assert [next(notifications) for _ in range(4)] == ["READY=1", *["WATCHDOG=1"] * 3]
    daemon.process.terminate()
    assert next(state for state in notifications if state != "WATCHDOG=1") == "STOPPING=1"
    assert daemon.process.wait(PATIENCE_S) == 0


def test_sigterm_stores_acks_and_waits_for_no_client(serve):
    daemon = serve(subscriber={"BatchSize": 1, "MaxInFlight": 100})
    subscriber = daemon.connect().subscribe()
    assert daemon.connect().publish("acked", *["unread" * 100_000] * 10)["ok"]
    daemon.connect().sock.sendall(b'{"topic":"t","messages":[')
    subscriber.send(topic="t", subscriber="s", acks=[1])
    assert daemon.stop(signal.SIGTERM) == 0
    assert not os.path.exists(daemon.socket)
    counts = daemon.start().counts()
    assert (counts["acked"], counts["ready"]) == (1, 10)


def test_what_was_meant_for_another_process_is_ignored(monkeypatch):
    for name, value in {"LISTEN_FDS": "1", "WATCHDOG_USEC": "4000000"}.items():
        monkeypatch.setenv(name, value)
    assert systemd.watchdog_interval_s() == 2
    for name in ("LISTEN_PID", "WATCHDOG_PID"):
        monkeypatch.setenv(name, str(os.getppid()))
    assert systemd.inherited_sockets() == []
    assert systemd.watchdog_interval_s() is None


def test_a_notify_socket_that_is_gone_only_draws_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "gone"))
    systemd.notify("READY=1")
    assert "READY=1" in caplog.text
