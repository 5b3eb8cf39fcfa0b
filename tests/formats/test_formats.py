"""What each release stored still opens, whole."""

import shutil
import socket
from contextlib import closing

import pytest

from ppmq.engine.core.keys import FORMAT_VERSION
from tests.formats.sample import AHEAD, FOLDER, JOBS, LARGE, MQTT_CONNECT, config
from tests.rig import Daemon, payloads, unused_port


@pytest.fixture
def port():
    return unused_port()


@pytest.fixture(params=["data", "backup"])
def daemon(request, version, port):
    sample = FOLDER / str(version) / request.param
    with closing(Daemon(**config(port))) as daemon:
        daemon.write_config()
        if request.param == "data":
            shutil.copytree(sample, daemon.folder / "data")
        else:
            daemon.run("restore", sample).check_returncode()
        daemon.run("verify").check_returncode()
        yield daemon.start()


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_everything_that_a_release_stored_is_there(daemon, port):
    peer = daemon.connect()
    first = ["plain", "/w==", "21 °C"]
    assert payloads(peer.ok(command="READ", topic="t")["messages"]) == first
    assert payloads(peer.ok(command="HISTORY", topic="t")["messages"]) == first[1:]
    assert peer.ok(command="DECLARE", topic="t", cursor="etl")["offset"] == 0
    assert peer.publish({"IdempotencyKey": "once"})["offsets"] == [3]
    peer.ok(command="COMMIT", transaction="x")
    taken = daemon.connect().subscribe().drain()
    assert payloads(taken) == [*first, "prepared"]
    assert (taken[1]["GivenKey"], taken[1]["Encoding"], taken[1]["Tags"]) == (
        "given",
        "base64",
        {"a": "b"},
    )

    assert peer.ok(command="PRODUCER", producer="p")["sequence"] == 3
    assert peer.ok(command="DEAD", **JOBS)["messages"][0]["Reason"] == "hopeless"
    assert peer.ok(command="ACQUIRE", claim="id", holder="other", **JOBS)["state"] == "done"
    peer.publish({"Key": "k", "Payload": "new", "Priority": 1}, topic="jobs")
    assert payloads(daemon.connect().subscribe(**JOBS).drain()) == ["urgent", "new"]
    assert [daemon.counts(**JOBS)[name] for name in ("delayed", "acked", "replaced")] == [1, 3, 1]

    peer.publish({"Payload": "last", "Priority": 2}, topic="declared")
    assert payloads(daemon.connect().subscribe("declared", "d").drain()) == ["100%", "", "last"]
    peer.ok(command="WATCH", topic="t", retained=True)
    assert payloads(peer.take()) == ["21 °C"]
    with socket.create_connection(("127.0.0.1", port), 30) as device, device.makefile("rb") as replies:
        device.sendall(MQTT_CONNECT)
        assert replies.read(22) == b"\x20\2\1\0\x32\x10\0\6t/hall\0\1" + "21 °C".encode()


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_schedules_groups_rates_calls_and_kept_jobs_are_there(daemon):
    peer = daemon.connect()
    assert peer.ok(command="STATS")["schedules"]["leap day"]["cron"] == "0 3 29 2 *"

    peer.publish(*"abcdefgh", topic="ordered")
    worker = daemon.connect().subscribe("ordered", "rated")
    worker.ack(taken := worker.take())
    assert payloads(taken) == ["head", *"abcdefg"]  # The rate allows nine, and one was sent before.
    assert [daemon.counts("ordered", "rated")[name] for name in ("ready", "in_flight")] == [2, 0]

    states = [peer.ok(command="CALL", topic="calls", call=name)["state"] for name in ("open", "cancelled")]
    assert states == ["queued", "cancelled"]
    assert payloads(daemon.connect().subscribe("kept", "k").take()) == ["running"]


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_a_large_record_and_those_written_ahead_are_there(daemon):
    assert payloads(daemon.connect().subscribe("bulk", "b").drain()) == [LARGE, *AHEAD]
