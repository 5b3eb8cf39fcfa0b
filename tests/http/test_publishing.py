import gzip
import json
import os
import re
import resource
import shutil
import socket
import subprocess
from base64 import b64encode
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.network_rig import MIB, PASSWORD, memory_bytes, user
from tests.rig import PATIENCE_S, eventually, payloads

LINES = {"Content-Type": "application/x-ndjson"}
GZIP = {"Content-Encoding": "gzip"}
ANYONE = {"Publish": ["#"]}


def stored(daemon):
    return daemon.connect().subscribe().drain()


def test_a_body_is_one_message_with_the_querys_fields_and_is_on_disk_when_answered(site):
    daemon = site(topic={"Priorities": 3, "Dedupe": True})
    status, text, _ = daemon.post("/topics/t?priority=2&route_key=a/b&key=k%20%C3%A9", "é\r\n".encode())
    assert (status, json.loads(text)["offsets"]) == (200, [1])
    daemon.post("/topics/t?delay=1h", b"later")
    daemon.post("/topics/t", b"\xff\x00")
    daemon.post("/topics/t", b"")
    binary, empty, first = stored(daemon.restart())
    assert [first[name] for name in ("Payload", "Key", "Priority", "RouteKey")] == ["é\r\n", "k é", 2, "a/b"]
    assert (binary["Payload"], binary["Encoding"], empty["Payload"]) == ("/wA=", "base64", "")
    assert daemon.counts()["delayed"] == 1


@pytest.mark.parametrize(
    "pack", [bytes, gzip.compress, lambda b: gzip.compress(b[:9]) + gzip.compress(b[9:])]
)
def test_lines_are_taken_as_people_save_them(site, pack):
    daemon, headers = site(Limits={"FrameMessages": 4}), LINES | ({} if pack is bytes else GZIP)
    body = '\ufeff{"n":1}\r\n\r\n \t\n\n a\u2028b\x0c \nlast'.encode()
    assert daemon.post("/topics/t", pack(body), **headers)[0] == 200
    assert daemon.post("/topics/t?route_key=r", pack(b"caf\xe9\r\nnext\n" + b"\n" * MIB), **headers)[0] == 200
    assert daemon.post("/topics/t", pack(b"\n"), **headers)[0] == 200
    assert payloads(stored(daemon)) == ['{"n":1}', " a\u2028b\x0c ", "last", "Y2Fm6Q==", "next"]


def test_each_line_gets_the_order_key_of_the_query(site):
    daemon = site()
    assert daemon.post("/topics/t?order_key=ann", b"a\nb", **LINES)[0] == 200
    assert [(m["Payload"], m["OrderKey"]) for m in stored(daemon)] == [("a", "ann"), ("b", "ann")]


def test_a_repeated_idempotency_key_stores_nothing_even_after_a_restart(site):
    daemon, headers = site(), LINES | {"Idempotency-Key": "one"}
    daemon.post("/topics/t", b"a\nb", **headers)
    status, text, _ = daemon.restart().post("/topics/t", b"a\nb", **headers)
    assert (status, json.loads(text)["offsets"], json.loads(text)["duplicates"]) == (200, [1, 2], [0, 1])
    assert daemon.post("/topics/t", b"a", **headers)[0] == 409
    assert payloads(stored(daemon)) == ["a", "b"]


def test_what_a_retry_cannot_mend_gets_a_4xx_and_stores_nothing(site):
    limits = {"FrameBytes": "64KiB", "PayloadBytes": "1KiB", "FrameMessages": 100}
    daemon = site(topic={"MaxQueued": 50, "WhenFull": "reject"}, Limits=limits)
    for status, cause, path, body, headers in [
        (404, "no topic 'other'", "other", b"x", {}),
        (400, "it takes one each", "t?ttl=1s", b"x", {}),
        (400, "it takes one each", "t?key=a&key=b", b"x", {}),
        (413, "OrderKey has 5000 bytes", f"t?order_key={'a' * 5000}", b"x", {}),
        (400, "must be a number", "t?priority=high", b"x", {}),
        (400, "Priority is 99", "t?priority=99", b"x", {}),
        (400, "not a duration", "t?delay=soon", b"x", {}),
        (400, "does not go with lines", "t?key=k", b"x", LINES),
        (400, "UTF-16", "t", '{"n":1}\r\n'.encode("utf-16"), LINES),
        (400, "gzip", "t", b"plain text", GZIP),
        (400, "ends early", "t", gzip.compress(b"a\nb\n")[:-3], GZIP | LINES),
        (415, "only gzip", "t", b"x", {"Content-Encoding": "br"}),
        (413, "FrameBytes", "t", b"x" * 70_000, {}),
        (413, "FrameBytes", "t", iter([b"x" * 40_000] * 2), {}),
        (413, "FrameBytes", "t", gzip.compress(bytes(20 * MIB)), GZIP),
        (413, "FrameBytes", "t?route_key=" + "r" * 2000, b"x\n" * 40, LINES),
        (413, "messages[1].Payload", "t", b"fine\n" + b"x" * 2000, LINES),
        (413, "FrameMessages", "t", b"x\n" * 101, LINES),
        (413, "FrameMessages", "t", b"\n" * 200 + b"x\n" * 101, LINES),
        (413, "MaxQueued", "t", b"x\n" * 51, LINES),
    ]:
        got, text, _ = daemon.post(f"/topics/{path}", body, **headers)
        assert (got, cause in text) == (status, True), (path, text)
    assert daemon.counts()["enqueued"] == 0


def test_what_a_retry_can_mend_gets_429_or_503(site):
    daemon = site(topic={"MaxQueued": 3, "WhenFull": "reject"}, MaxDiskBytes="2MiB")
    assert daemon.post("/topics/t", b"x" * 3 * MIB)[0] == 503
    assert daemon.post("/topics/t", b"x" * 10_000 + b"\nb", **LINES)[0] == 200
    status, _, headers = daemon.post("/topics/t", b"c\nd", **LINES)
    assert (status, headers["Retry-After"], daemon.counts()["enqueued"]) == (429, "1", 2)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    assert daemon.post("/topics/t", b"c")[0] == 503


def test_bodies_that_are_refused_or_cut_short_leave_nothing_in_memory(site):
    daemon, body = site(topic={"MaxQueued": 1, "WhenFull": "reject"}, Anonymous=ANYONE), b"x" * 2 * MIB
    head = b"POST /topics/t HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % (len(body) + 1)
    assert daemon.post("/topics/t", body)[0] == 200
    before_bytes = memory_bytes(daemon)
    for _ in range(30):
        assert daemon.post("/topics/t", body)[0] == 429
        with daemon.dial() as sock:
            sock.sendall(head + body)
            sock.shutdown(socket.SHUT_WR)
            assert sock.recv(1000).startswith(b"HTTP/1.1 400")
    assert daemon.ask(command="STATS")["buffers"]["bytes"] == 0
    assert memory_bytes(daemon) - before_bytes < 30 * MIB


@pytest.mark.parametrize(("route_key", "missing_bytes", "status"), [(b"b", 0, b"401"), (b"a", 1, b"408")])
def test_bodies_that_lack_a_login_or_their_end_leave_nothing_in_memory(
    site, route_key, missing_bytes, status
):
    daemon, body = site(Anonymous={"Publish": ["t/a"]}, Limits={"FrameTime": "300ms"}), b"x" * 4 * MIB
    head = b"POST /topics/t?route_key=%b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    before_bytes = memory_bytes(daemon)
    for _ in range(15):
        with daemon.dial() as sock, suppress(ConnectionError):  # A busy machine may send too slowly.
            sock.sendall(head % (route_key, len(body) + missing_bytes) + body)
            assert sock.recv(12)[-3:] in (status, b"408")
    assert memory_bytes(daemon) - before_bytes < 35 * MIB


def test_it_goes_by_the_users_rights(site):
    daemon = site(Users=[user("ann", Publish=["t/mine"])], Anonymous={"Publish": ["t/public"]})
    expected = {("mine", "ann"): 200, ("public", "ann"): 403, ("public", None): 200, ("mine", None): 401}
    got = {(key, name): daemon.post(f"/topics/t?route_key={key}", b"x", name)[0] for key, name in expected}
    assert got == expected
    assert daemon.post("/topics/t?route_key=mine", b"x", "bob")[0] == 401
    assert daemon.post("/topics/secret", b"x", "ann")[0] == 403


def test_only_listed_pages_may_publish_and_a_star_lends_no_page_a_remembered_password(site):
    daemon = site(origins=["https://app.example", "*"], Anonymous=ANYONE)
    status, _, headers = daemon.post("/topics/t", b"x", Origin="https://app.example")
    assert (status, headers["Access-Control-Allow-Origin"]) == (200, "https://app.example")
    assert daemon.post("/topics/t", b"x", None, Origin="https://other.example")[0] == 200
    assert daemon.post("/topics/t", b"x", Origin="https://other.example")[0] == 403
    strict = site(origins=["https://app.example"], Anonymous=ANYONE)
    assert strict.post("/topics/t", b"x", None, Origin="https://other.example")[0] == 403
    assert strict.post("/topics/t", b"x", None, Host="rebound.example")[0] == 401
    for origin, status in (("https://app.example", 204), ("https://other.example", 403)):
        assert strict.request("OPTIONS", "/topics/t", None, None, Origin=origin)[0] == status
    assert strict.counts()["enqueued"] == 0


def test_a_connection_lives_while_it_publishes_and_ends_when_idle_or_half_sent(site):
    daemon = site(Anonymous=ANYONE, Limits={"FrameTime": "2s"})
    with closing(HTTPConnection(daemon.address, timeout=PATIENCE_S)) as connection:
        connection.connect()
        sock = connection.sock

        def publishes_for_long():
            connection.request("POST", "/topics/t", b"x" * 50_000)
            assert json.load(connection.getresponse())["offsets"]
            return daemon.ask(command="STATS")["uptime"] > 3

        eventually(publishes_for_long)
        assert (connection.sock, sock.recv(1)) == (sock, b"")
    count, sock = daemon.counts()["enqueued"], daemon.dial()
    sock.sendall(b"POST /topics/t HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\nhalf")
    assert (b" 408 " in sock.recv(100), daemon.counts()["enqueued"]) == (True, count)


def test_requests_may_be_pipelined_and_followed_by_a_half_close(site):
    daemon = site(Anonymous=ANYONE)
    sock, bodies = daemon.dial(), [f"{n:0500}" for n in range(200)]
    head = "POST /topics/t HTTP/1.1\r\nHost: localhost\r\nContent-Length: 500\r\n\r\n"
    sock.sendall("".join(head + body for body in bodies).encode())
    sock.shutdown(socket.SHUT_WR)
    assert sock.makefile("rb").read().count(b" 200 OK") == 200
    assert payloads(stored(daemon)) == bodies


def test_bodies_share_the_buffers_and_the_connections_limit(site):
    limits = {"FrameBytes": "4MiB", "BufferedBytes": "8MiB", "PayloadBytes": "4MiB", "Connections": 30}
    daemon = site(Anonymous=ANYONE, Limits=limits)
    packed, before_bytes = gzip.compress(bytes(3 * MIB)), memory_bytes(daemon)
    head = (
        b"POST /topics/t HTTP/1.1\r\nHost: localhost\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n"
    )
    for _ in range(25):
        daemon.dial().sendall(head % len(packed) + packed[:-1])
    eventually(lambda: daemon.ask(command="STATS")["buffers"]["bytes"] > 3 * MIB)
    assert memory_bytes(daemon) - before_bytes < 30 * MIB
    few = site(Anonymous=ANYONE, Limits={"Connections": 1})
    few.dial().sendall(head % len(packed) + packed[:-1])
    eventually(lambda: few.ask(command="STATS").get("buffers", {}).get("bytes"))
    status, text, _ = few.post("/topics/t", b"x", None)
    assert (status, "Limits.Connections" in text) == (503, True)


def test_curl_posts_a_large_file_over_tls(site, authority, tmp_path):
    daemon, lines = site(tls=True), [b64encode(os.urandom(750)).decode() for _ in range(2000)]
    (tmp_path / "lines.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    curl = shutil.which("curl") or pytest.skip("needs the package curl")
    headers = [f"-H{name}: {value}" for name, value in (LINES | GZIP).items()]
    options = ["--noproxy", "*", "--cacert", authority.ca, "-u", f"ann:{PASSWORD}", "--fail-with-body"]
    url = f"https://{daemon.address}/topics/t"
    subprocess.run([curl, *options, *headers, "--data-binary", f"@{tmp_path}/lines.gz", url], check=True)
    assert payloads(stored(daemon)) == lines


def test_syslog_ng_as_the_manual_sets_it_up_waits_out_a_full_queue_and_loses_nothing(site, tmp_path):
    program = shutil.which("syslog-ng", path=f"{os.environ['PATH']}:/usr/sbin")
    if program is None:
        pytest.skip("needs the packages syslog-ng-core and syslog-ng-mod-http")
    daemon, lines = site(topic={"MaxQueued": 1000, "WhenFull": "reject"}), [f'"é" {n}' for n in range(1500)]
    manual = (Path(__file__).parents[2] / "docs/reference/http.md").read_text()
    destination = re.search(r"destination d_ppmq .*?\n};", manual, re.DOTALL)[0]
    for old, new in {"127.0.0.1:4681/topics/logs": f"{daemon.address}/topics/t", "shipper": "ann"}.items():
        destination = destination.replace(old, new)
    (tmp_path / "input").write_text("\n".join(lines) + "\n")
    source = f'source {{ file("{tmp_path}/input" flags(no-parse) log-iw-size(2000)); }};'
    route = f"log {{ {source} destination(d_ppmq); flags(flow-control); }};"
    (tmp_path / "conf").write_text(f"@version: current\n{destination.replace('PASSWORD', PASSWORD)}\n{route}")
    files = [f"--{name}={tmp_path}/{name}" for name in ("persist-file", "pidfile", "control")]
    command = [program, "-F", "--no-caps", f"--cfgfile={tmp_path}/conf", *files]
    with subprocess.Popen(command, env={"no_proxy": "*"}) as shipper:
        try:
            eventually(lambda: daemon.ask(command="STATS")["refused"].get("queue_full"))
            worker, taken = daemon.connect().subscribe(), []
            eventually(lambda: taken.extend(worker.drain()) or len(taken) >= len(lines))
        finally:
            shipper.kill()
    assert [json.loads(payload)["message"] for payload in payloads(taken)] == lines
