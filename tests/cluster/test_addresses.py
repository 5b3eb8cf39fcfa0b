"""Tests lists of addresses. They need no election, so a single daemon stands behind the last."""

import os
import pickle

import pytest

import ppmq
from ppmq.client.core import heartbeat
from ppmq.client.endpoint import find_endpoint
from tests.network_rig import EVERYONE, Authority
from tests.rig import eventually, unused_port


def test_a_verb_passes_over_addresses_that_are_down_or_not_to_be_trusted(serve, tmp_path):
    listen = f"127.0.0.1:{unused_port()}"
    daemon = serve(Tcp={"Listen": listen, "Tls": Authority(tmp_path).tls}, Anonymous=EVERYONE)
    down = f"{daemon.folder}/none.sock,tcp://127.0.0.1:{unused_port()}"
    assert daemon.run("pub", "t", "x", "--socket", f"{down},tls://{listen},{daemon.socket}").returncode == 0
    assert daemon.counts()["ready"] == 1
    with ppmq.connect(down, timeout=0.2) as mq, pytest.raises(ppmq.Unavailable, match=r"none\.sock or tcp:"):
        mq.publish("t", "x")
    with ppmq.connect(f"tls://{listen},tls://{listen}") as mq, pytest.raises(ppmq.Error, match="certificate"):
        mq.publish("t", "x")


def test_a_quiet_daemon_is_asked_for_a_sign_of_life_and_not_left(serve, monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.1)
    quiet, other = serve(), serve()
    with ppmq.connect(f"{quiet.socket},{other.socket}") as mq, mq.subscribe("t", "s") as messages:
        start_s = quiet.ask(command="STATS")["uptime"]
        eventually(lambda: other.counts()["consumers"] or quiet.ask(command="STATS")["uptime"] > start_s + 1)
        assert other.counts()["consumers"] == 0
        quiet.connect().publish("still here")
        assert next(messages).payload == "still here"


def test_spark_reads_on_through_a_list_that_was_sent_to_an_executor(serve, tmp_path):
    spark = pytest.importorskip("ppmq.spark.daemon", reason="needs ppmq[spark]", exc_type=ImportError)
    authority, listen = Authority(tmp_path), f"127.0.0.1:{unused_port()}"
    tcp = {"Listen": listen, "Tls": authority.tls}
    daemon = serve(Tcp=tcp, Anonymous=EVERYONE)
    epoch = daemon.connect().publish("x")["epoch"]
    endpoint = find_endpoint(f"tcp://127.0.0.1:{unused_port()},tls://{listen}", ca=authority.ca)
    sent = pickle.dumps(spark.DaemonClient(endpoint))
    os.unlink(authority.ca)
    with pickle.loads(sent) as received:
        assert received.read("t", epoch, 0, 10).last == 1
        received.ask = None  # From now on, messages must come by the raw read.
        assert received.read("t", epoch, 0, 10).last == 1


def test_a_comma_in_the_path_of_a_file_parts_nothing(tmp_path):
    (path := tmp_path / "a,b").touch()
    for given in (str(path), tmp_path / "c,d"):
        assert [each.address for each in find_endpoint(given).each()] == [str(given)]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("a,,b", "an empty address"),
        ("a,tcp://b", "not an address"),
        ("tcp://me:pass,word@b:1", "takes no user"),
    ],
)
def test_each_address_of_a_list_is_checked(given, cause):
    with pytest.raises(ppmq.Error, match=cause):
        find_endpoint(given)
