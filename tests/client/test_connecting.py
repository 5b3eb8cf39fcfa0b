import asyncio
import json
import os
import pickle
import shutil
import signal
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ppmq
from ppmq.client.core.channel import Channel
from ppmq.client.endpoint import Endpoint, find_endpoint, read_password
from tests.rig import eventually, payloads


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in ("SOCKET", "USER", "PASSWORD_FILE", "CA", "CERT", "CONFIG"):
        monkeypatch.delenv(f"PPMQ_{name}", raising=False)


def run(daemon, program):
    done = subprocess.run([sys.executable, "-c", program], env=daemon.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_blocking_client_loads_nothing_heavy(serve):
    loaded = run(serve(), "import ppmq, sys; ppmq.connect().publish('t', 'x'); print(*sys.modules)").split()
    assert not {"plyvel", "uvloop", "asyncio", "yaml", "pyspark", "rich", "ssl", "ppmq.engine"} & set(loaded)


def test_every_public_name_can_be_loaded():
    assert all(getattr(ppmq, name) for name in dir(ppmq))
    assert not hasattr(ppmq, "no_such_name")


def test_arguments_come_before_variables_and_those_before_the_config(tmp_path, monkeypatch):
    (config := tmp_path / "ppmq.yaml").write_text("ServerSocket: /run/configured.sock")
    (secret := tmp_path / "secret").write_text("sesame\n")
    assert find_endpoint(config=config) == Endpoint("/run/configured.sock")
    variables = {"SOCKET": "tls://mq:1", "USER": "u", "PASSWORD_FILE": secret, "CA": "/ca", "CERT": "/cert"}
    for name, value in variables.items():
        monkeypatch.setenv(f"PPMQ_{name}", str(value))
    endpoint = find_endpoint(config=config)
    assert pickle.loads(pickle.dumps(endpoint)) == Endpoint("tls://mq:1", "u", "sesame", "/ca", "/cert")
    assert "sesame" not in repr(endpoint)
    assert find_endpoint("/a", user="v", password="p", ca="/b", cert="/c") == Endpoint(
        "/a", "v", "p", "/b", "/c"
    )


@pytest.mark.parametrize(
    "address",
    ["http://h:1", "tcp://h", "tcp://:1", "tcp://h:x", "tls://[::1", "tcp://u:secret@h:1", "/" + "x" * 200],
)
def test_a_bad_address_is_refused_at_once(address):
    with pytest.raises(ppmq.Refused) as refusal:
        ppmq.connect(address)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("saved", [b" p w", b" p w\n", b" p w\r\n\r\n", b"\xef\xbb\xbf p w\r\n"])
def test_a_password_file_is_read_however_it_was_saved(tmp_path, saved):
    (tmp_path / "secret").write_bytes(saved)
    assert read_password(tmp_path / "secret") == " p w"


def test_a_login_that_lacks_a_part_says_which(tmp_path):
    with pytest.raises(ppmq.Refused, match="PPMQ_PASSWORD_FILE"):
        ppmq.connect("/a", user="u")
    with pytest.raises(ppmq.Refused, match="No such file"):
        read_password(tmp_path / "absent")


def test_each_connection_sends_nothing_but_auth_until_that_is_answered():
    channel = Channel(Endpoint("/a", "u", "p"), None)
    channel.submit({"command": "STATS"}, repeatable=True)
    for _ in range(2):
        channel.opened()
        auth = json.loads(channel.take_output())
        assert (auth["command"], auth["user"], auth["password"]) == ("AUTH", "u", "p")
        for byte in b'{"id":%d,"ok":true}\n' % auth["id"]:
            assert channel.take_output() == b""
            channel.received(bytes([byte]))
        assert json.loads(channel.take_output())["command"] == "STATS"
        channel.lost(None)


def test_a_failed_write_in_the_daemon_makes_the_same_frame_go_again():
    channel = Channel(Endpoint("/a"), None)
    call = channel.submit({"receipt": "r"}, repeatable=True)
    channel.opened()
    frame = channel.take_output()
    channel.received(b'{"id":1,"ok":false,"error":{"code":"unavailable","message":"a write failed"}}\n')
    eventually(lambda: channel.tick() is None)
    assert (channel.take_output(), call.is_done()) == (frame, False)


def test_a_call_waits_for_a_daemon_that_is_not_up_yet(serve, connect):
    daemon = serve()
    daemon.stop(signal.SIGTERM)
    with ThreadPoolExecutor() as pool:
        publishing = pool.submit(connect(daemon.socket).publish, "t", "x")
        daemon.start()
        assert publishing.result().offset == 1


def test_a_call_that_timed_out_unsent_names_the_cause_and_is_never_sent(serve, connect):
    daemon = serve()
    daemon.stop()
    mq = connect(daemon.socket, timeout=1)
    with pytest.raises(ppmq.Unavailable, match=f"{daemon.socket}: Connection refused") as failure:
        mq.publish("t", "late")
    assert not failure.value.uncertain
    daemon.start()
    assert mq.publish("t", "x").offset == 1


def test_a_frozen_daemons_late_reply_is_not_taken_for_the_next(serve, connect):
    daemon = serve()
    mq = connect(daemon.socket, timeout=1)
    daemon.process.send_signal(signal.SIGSTOP)
    with pytest.raises(ppmq.Unavailable, match="may have taken effect"):
        mq.publish("t", "first")
    daemon.process.send_signal(signal.SIGCONT)
    assert mq.publish("t", "second").offset == 2


def test_a_forked_child_gets_its_own_connection_and_leaves_the_parents_alone(serve):
    daemon = serve()
    program = """if True:
        import os, sys, ppmq
        with ppmq.connect() as mq:
            mq.publish("t", "held")
            subscription = mq.subscribe("t", "s", max_in_flight=1)
            held = subscription.get()
            if os.fork() == 0:
                mq.publish("t", "child")
                sys.exit(list(subscription) != [])
            assert os.wait()[1] == 0
            assert held.extend() > 0
            held.ack()
            mq.publish("t", "parent")
    """
    run(daemon, program)
    assert payloads(daemon.connect().subscribe().drain()) == ["child", "parent"]


@pytest.mark.parametrize("take", ["ppmq.connect().subscribe('t', 's').get()", "run(take())"])
def test_a_surviving_child_does_not_hide_its_parents_death(serve, take):
    daemon = serve()
    daemon.connect().publish("x")
    program = f"""if True:
        import asyncio, os, ppmq
        async def take():
            return await ppmq.aio.connect().subscribe("t", "s").get()
        run = asyncio.new_event_loop().run_until_complete
        held = {take}
        if os.fork() == 0:
            os.read(0, 1)
        os._exit(0)
    """
    with subprocess.Popen([sys.executable, "-c", program], env=daemon.env, stdin=subprocess.PIPE) as parent:
        assert parent.wait() == 0
        assert daemon.connect().subscribe().take()[0]["Attempt"] == 2


def test_dropped_clients_leave_no_connection_or_descriptor_behind(serve):
    daemon = serve()
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        ppmq.connect(daemon.socket).publish("t", "x")
    eventually(lambda: len(os.listdir("/proc/self/fd")) <= before)


def test_an_asyncio_client_takes_async_iterables_and_outlives_its_loop(serve):
    daemon = serve()
    mq = ppmq.aio.connect(daemon.socket)

    async def source():
        yield "a"
        await asyncio.sleep(0)
        yield "b"

    async def read():
        async with await mq:
            async for message in mq.subscribe("t", "s"):
                await message.ack()
                if message.payload == "b":
                    break

    assert asyncio.run(mq.publish_many("t", source())) == 2
    asyncio.run(read())
    assert daemon.counts()["acked"] == 2


def test_a_cancelled_wait_loses_no_message(serve):
    async def main():
        async with ppmq.aio.connect(serve().socket) as mq, mq.subscribe("t", "s") as subscription:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(subscription), 0.01)
            await mq.publish("t", "x")
            return (await anext(subscription)).payload

    assert asyncio.run(main()) == "x"


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Make a self-signed certificate for 127.0.0.1, with its key."""
    if not shutil.which("openssl"):
        pytest.skip("needs the package openssl")
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mq -keyout - -out -"
    words = ["openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1"]
    path.write_bytes(subprocess.run(words, check=True, capture_output=True).stdout)
    return path


@pytest.fixture
def tls_port(serve, relay, certificate):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(certificate)
    context.verify_mode = ssl.CERT_REQUIRED
    return relay(serve(), context).port


def test_tls_carries_large_frames_with_a_client_certificate(tls_port, connect, certificate):
    mq, payload = connect(f"tls://127.0.0.1:{tls_port}", ca=certificate, cert=certificate), "x" * 5_000_000
    mq.publish("t", payload)
    assert mq.subscribe("t", "s").get().payload == payload


@pytest.mark.parametrize(("host", "trusted"), [("127.0.0.1", False), ("localhost", True)])
def test_a_strangers_or_another_hosts_certificate_fails_without_retries(
    tls_port, connect, certificate, host, trusted
):
    mq = connect(
        f"tls://{host}:{tls_port}", ca=certificate if trusted else None, cert=certificate, timeout=None
    )
    with pytest.raises(ppmq.Unavailable, match="certificate verify failed"):
        mq.stats()
