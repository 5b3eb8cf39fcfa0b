import resource
import shlex
import socket
import subprocess
import sys

import pytest

from tests.rig import Daemon, eventually, unused_port


@pytest.mark.parametrize("tls", [False, True])
def test_healthz_needs_no_login(site, tls):
    daemon = site(tls)
    assert [daemon.get(path) for path in ("/healthz", "/nothing", "/ws")] == [200, 404, 400]


def test_healthz_fails_while_the_store_cannot_be_written(site):
    daemon = site()
    peer, unlimited = daemon.connect(), resource.RLIM_INFINITY
    peer.publish("x" * 10_000)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (4000, unlimited))
    assert peer.publish("x")["error"]["code"] == "unavailable"
    assert daemon.get("/healthz") == 503
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    eventually(lambda: daemon.get("/healthz") == 200)


def test_a_request_is_answered_after_a_half_close(site):
    sock = site().dial()
    sock.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
    sock.shutdown(socket.SHUT_WR)
    assert sock.makefile("rb").read().endswith(b"\r\n\r\nok\n")


def test_a_malformed_request_gets_400_and_stays_out_of_the_log(site):
    daemon = site()
    sock = daemon.dial()
    sock.sendall(b"GET / HTTP/1.1\r\nAuthorization : secret\r\n\r\n")
    assert b" 400 " in sock.recv(100)
    assert "secret" not in daemon.log()


def test_an_endless_request_is_cut_off(site):
    sock = site().dial()
    sock.sendall(b"GET / HTTP/1.1\r\n" + b"X-Padding: %b\r\n" % (b"x" * 4000) * 50)
    sock.settimeout(10)
    assert sock.recv(100) == b""


def test_a_request_must_arrive_in_time(site):
    sock = site(Limits={"FrameTime": "300ms"}).dial()
    sock.sendall(b"GET / HTTP/1.1\r\n")
    assert sock.recv(100) == b""


def test_only_pages_of_the_same_host_or_of_origins_may_open_a_websocket(site):
    daemon = site(origins=["HTTPS://App.example:443/"])
    expected = {
        f"http://{daemon.address}": 101,
        "https://app.example": 101,
        "http://app.example": 403,
        "https://app.example.evil.test": 403,
        "http://127.0.0.1:1": 403,
        "null": 403,
    }
    assert {origin: daemon.ws(Origin=origin).status for origin in expected} == expected
    assert daemon.ws().status == 101


def test_a_star_allows_every_origin(site):
    assert site(origins=["*"]).ws(Origin="null").status == 101


def test_a_rebound_name_does_not_reach_anonymous(site):
    daemon = site(Anonymous={}, origins=["https://mq.example"])
    expected = {"evil.test:80": 403, "localhost:9": 101, "[::1]:9": 101, "pi.local": 101, "mq.example": 101}
    assert {host: daemon.ws(host, Origin=f"http://{host}").status for host in expected} == expected
    assert daemon.ws("evil.test").status == 101


def test_any_name_will_do_with_tls_or_without_anonymous(site):
    secure = site(tls=True, Anonymous={})
    assert secure.ws("mq.example", Origin="https://mq.example").status == 101
    assert secure.ws("mq.example", Origin="http://mq.example").status == 403
    assert site().ws("mq.example", Origin="http://mq.example").status == 101


def test_without_the_extra_the_error_names_it():
    daemon = Daemon(Http={"Listen": f"127.0.0.1:{unused_port()}"}, Anonymous={})
    daemon.write_config()
    program = "import sys; sys.modules['aiohttp'] = None; from ppmq.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "serve"], env=daemon.env, capture_output=True)
    checked = subprocess.run([sys.executable, "-c", program, "check"], env=daemon.env, capture_output=True)
    daemon.close()
    install = f"in ppmq's source folder, run `{shlex.quote(sys.executable)} -m pip install -e '.[http]'`"
    cause = f"the Http listener needs aiohttp: {install}\n"
    assert (result.returncode, result.stderr.decode()) == (2, f"ppmq: {cause}")
    assert (checked.returncode, checked.stderr.decode().endswith(cause)) == (0, True)


def test_a_reload_admits_a_new_origin(site):
    daemon, origin = site(), "https://app.example.com"
    assert daemon.ws(Origin=origin).status == 403
    daemon.settings["Http"]["Origins"] = [origin]
    daemon.write_config()
    assert daemon.ask(command="RELOAD")["restart"] == []
    assert daemon.ws(Origin=origin).status == 101
