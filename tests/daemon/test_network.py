import json
import signal
import socket
import ssl
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import ppmq
from tests.network_rig import (
    AUTH,
    EVERYONE,
    MIB,
    PASSWORD,
    Authority,
    all_at_once,
    code,
    dial,
    lines,
    logged_in,
    memory_bytes,
    port_of,
    publishing,
    user,
)
from tests.rig import Daemon, Peer, eventually, payloads, unused_port


def failure_to_start(**settings):
    daemon = Daemon(Users=[user("ann")], **settings)
    daemon.write_config()
    result = daemon.run("serve")
    daemon.close()
    assert b"Traceback" not in result.stderr
    return result.returncode, result.stderr.decode()


# These test listeners and certificates.


def test_a_list_of_listeners_serves_on_each(serve, authority):
    plain, secure = unused_port(), unused_port()
    listeners = [{"Listen": f"localhost:{plain}"}, {"Listen": f"127.0.0.1:{secure}", "Tls": authority.tls}]
    serve(Tcp=listeners, Anonymous=EVERYONE)
    for number, sock in enumerate([dial(plain), dial(secure, authority.context())], 1):
        peer = Peer(sock)
        assert peer.publish("a")["offsets"] == [number]
        peer.close()


def test_connections_have_keepalive(listen):
    daemon = listen()
    peer = logged_in(daemon.dial(), "ann")
    ends = [f"0100007F:{port:04X}" for port in (port_of(daemon), peer.sock.getsockname()[1])]

    def timer():
        rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
        return next(row[5] for row in rows if row[1:3] == ends)

    eventually(lambda: timer().startswith("02:"))


def test_client_ca_admits_only_its_own_certificates_and_they_still_log_in(listen, authority, tmp_path):
    daemon = listen({**authority.tls, "ClientCa": authority.ca})
    for cert in (None, Authority(tmp_path).client):
        with pytest.raises(ssl.SSLError, match="ALERT"):
            daemon.dial(cert).ask(**AUTH)
    peer = daemon.dial(authority.client)
    assert code(peer.publish("a")) == "denied"
    assert logged_in(peer, "ann").publish("a")["ok"]
    assert "TLS with 127.0.0.1 failed" in daemon.log()


def test_plain_text_on_a_tls_listener_is_turned_away(listen, authority):
    daemon = listen(authority.tls)
    with dial(port_of(daemon)) as sock:
        sock.sendall(lines(AUTH | {"id": 1}))
        assert b"ok" not in sock.makefile("rb").read()
    assert PASSWORD not in daemon.log()


def test_unusable_certificates_and_users_stop_the_start_with_their_cause(authority, tmp_path):
    other = Authority(tmp_path)
    for tls, cause in [
        ({"Cert": "/missing.pem"}, "Tls.Cert: cannot read /missing.pem"),
        ({"Cert": authority.cert}, "unless Key names another file"),
        ({**authority.tls, "Key": other.key}, "KEY_VALUES_MISMATCH"),
        ({**authority.tls, "ClientCa": other.key}, "has no PEM certificate"),
    ]:
        status, error = failure_to_start(Tcp={"Listen": f"127.0.0.1:{unused_port()}", "Tls": tls})
        assert status == 2
        assert cause in error


def test_a_port_in_use_stops_the_start():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        status, error = failure_to_start(Tcp={"Listen": address})
    assert (status, error) == (1, f"ppmq: Tcp: cannot listen on {address}: Address already in use\n")


# These test closing and back-pressure.


def test_a_client_that_half_closes_gets_every_reply(listen_either):
    peer = listen_either().dial()
    peer.sock.sendall(lines(AUTH, *(publishing("x" * 1000, id=number) for number in range(2000))))
    socket.socket.shutdown(peer.sock, socket.SHUT_WR)
    assert [reply["id"] for reply in iter(peer.read, None)] == list(range(2000))


def test_a_close_notify_is_a_half_close(listen, authority):
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = authority.context().wrap_bio(incoming, outgoing, server_hostname="127.0.0.1")
    with dial(port_of(listen(authority.tls))) as sock:

        def pumped(step):
            while True:
                with suppress(ssl.SSLWantReadError):
                    return step()
                sock.sendall(outgoing.read())
                incoming.write(sock.recv(MIB))

        pumped(tls.do_handshake)
        tls.write(lines(AUTH, publishing("a", id=1)))
        with pytest.raises(ssl.SSLWantReadError):
            tls.unwrap()
        assert json.loads(pumped(tls.read))["offsets"] == [1]


def test_what_a_client_sent_before_it_left_is_stored(listen_either):
    daemon = listen_either(topic={"MaxQueued": 10})
    peer = daemon.dial()
    peer.sock.sendall(lines(AUTH, *(publishing(f"{number:0500}") for number in range(200))))
    peer.close()
    worker, taken = daemon.connect().subscribe(), []
    while len(taken) < 200:
        taken += (batch := worker.take())
        worker.ack(batch)
    assert list(map(int, payloads(taken))) == list(range(200))


def test_a_subscriber_that_stops_reading_costs_little_and_later_gets_all(listen_either):
    daemon = listen_either(subscriber={"MaxInFlight": 10_000})
    slow, publisher = logged_in(daemon.dial(), "ann").subscribe(), daemon.connect()
    for _ in range(60):
        assert publisher.publish(*["x" * 100_000] * 10)["ok"]
    assert daemon.counts()["in_flight"] < 200
    taken = 0
    while taken < 600:
        taken += len(slow.take())


def test_a_client_that_reads_no_replies_is_no_longer_read(listen_either):
    daemon = listen_either()
    peer = logged_in(daemon.dial(), "ann")
    before_bytes = memory_bytes(daemon)
    peer.sock.settimeout(1)
    with pytest.raises(TimeoutError):
        list(map(peer.sock.sendall, [lines(*[{"id": "x" * 1000}] * 1000)] * 200))
    assert memory_bytes(daemon) - before_bytes < 16 * MIB


def test_large_frames_at_once_keep_to_the_budget_and_all_arrive(listen_either):
    daemon = listen_either(Limits={"FrameBytes": "3MiB", "BufferedBytes": "6MiB"})
    peers = [logged_in(daemon.dial(), "ann") for _ in range(40)]
    replies, rise_bytes = all_at_once(daemon, peers, lines({"id": 1, "padding": "x" * 2 * MIB}))
    assert replies == [{"id": 1, "ok": True}] * 40
    assert rise_bytes < 30 * MIB


def test_a_stop_answers_what_has_arrived_and_closes(listen_either):
    daemon = listen_either()
    peer, _ = logged_in(daemon.dial(), "ann"), daemon.dial()
    peer.send(id=9, **publishing("a"))
    assert daemon.stop(signal.SIGTERM) == 0
    assert code(peer.read()) == "ok"
    assert peer.read() is None
    assert logged_in(daemon.start().dial(), "ann").subscribe().take()


# These test our own clients.


@pytest.mark.parametrize("scheme", ["tcp", "tls"])
def test_the_python_client_logs_in_also_after_a_restart(listen, authority, scheme):
    daemon = listen({**authority.tls, "ClientCa": authority.ca} if scheme == "tls" else None)
    address, files = f"{scheme}://127.0.0.1:{port_of(daemon)}", {"ca": authority.ca, "cert": authority.client}
    with ppmq.connect(address, user="ann", password=PASSWORD, **files) as mq:
        mq.publish("t", "a" * MIB)
        daemon.restart()
        mq.publish("t", "b")
        messages = iter(mq.subscribe("t", "s"))
        first = next(messages)
        first.ack()
        assert (first.payload, next(messages).payload) == ("a" * MIB, "b")
    with pytest.raises(ppmq.Error, match="wrong user or password"):
        ppmq.connect(address, user="ann", password="no", **files).publish("t", "c")


def test_the_command_line_logs_in_with_the_file_that_passwd_hashed(listen, authority, tmp_path):
    secret = tmp_path / "password"
    secret.write_bytes("\ufeffpässword\r\n".encode())
    command = [sys.executable, "-m", "ppmq", "passwd"]
    line = subprocess.run(command, input=secret.read_bytes(), capture_output=True, check=True).stdout.decode()
    daemon = listen(authority.tls, Users=[{"Name": "ann", "PasswordHash": line, "Publish": "t"}])
    options = ["--socket", f"tls://127.0.0.1:{port_of(daemon)}", "--ca", authority.ca, "--user", "ann"]
    assert daemon.run("pub", "t", "a", *options, "--password-file", secret).returncode == 0
    assert logged_in(daemon.dial(), "ann", "pa\u0308ssword").publish("b")["offsets"] == [2]
