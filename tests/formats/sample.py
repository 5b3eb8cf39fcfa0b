"""A small store with one of everything, as a release wrote it. Those that exist are never written again.

When the format's version rises, add its folder: .venv/bin/python -m tests.formats.sample
"""

import shutil
import signal
import socket
from contextlib import closing
from pathlib import Path

from ppmq.engine.core.keys import FORMAT_VERSION
from tests.rig import Daemon, unused_port

FOLDER = Path(__file__).parent
CENTURY = "876000h"
JOBS = {"topic": "jobs", "subscriber": "s"}
LARGE, AHEAD = "large " * 500, [str(number) for number in range(100)]
MQTT_CONNECT = b"\x10\x12\0\4MQTT\4\0\0\0\0\6device"  # version 3.1.1, with a session that lasts


def config(port):
    return {
        "Mqtt": {"Listen": f"127.0.0.1:{port}"},
        "Anonymous": {"Subscribe": "#"},
        "Subscribers": [{"Name": "s"}],
        "Topics": [
            {"Name": "t", "Subscribers": "s", "History": {"Size": 2}, "IdempotencyTTL": CENTURY},
            {"Name": "jobs", "Subscribers": "s", "Dedupe": True, "Priorities": 2, "Expire": True},
        ],
    }


def fill(peer, port):
    with socket.create_connection(("127.0.0.1", port)) as device, device.makefile("rb") as replies:
        device.sendall(MQTT_CONNECT + b"\x82\x08\0\1\0\3t/+\1")
        assert replies.read(9)[-1] == 1
    peer.ok(command="DECLARE", topic="t", cursor="etl")
    peer.publish("plain", {"Key": "given", "Payload": "/w==", "Encoding": "base64", "Tags": {"a": "b"}})
    peer.publish({"Payload": "21 °C", "RouteKey": "hall", "Retain": True, "IdempotencyKey": "once"})
    peer.publish({"Key": "dead", "Payload": "dead"}, {"Key": "acked"}, topic="jobs")
    peer.subscribe(**JOBS).take()
    peer.ok(acks=[2], command="NACK", keys=[1], dead=True, reason="hopeless", **JOBS)
    peer.ok(command="UNSUBSCRIBE", **JOBS)
    jobs = [
        {"Key": "later", "Delay": CENTURY},
        {"Key": "k", "Payload": "old", "Priority": 1},
        {"Key": "urgent", "Payload": "urgent", "Expires": "2200-01-01T00:00:00Z"},
    ]
    peer.ok(topic="jobs", messages=jobs, producer="p", sequence=1)
    peer.ok(command="PREPARE", transaction="x", topic="t", messages=[{"Payload": "prepared"}])
    peer.ok(command="FINISH", claim="id", holder="h", ttl=CENTURY, **JOBS)
    peer.ok(command="DECLARE", topic="declared", subscriber="d", options={"Priorities": 3})
    leap_day = {"Cron": "0 3 29 2 *", "TimeZone": "Europe/Berlin", "Topic": "yearly", "Payload": "go"}
    peer.ok(command="DECLARE", topic="yearly")
    peer.ok(command="DECLARE", schedule="leap day", options=leap_day)
    peer.publish("100%", "", topic="declared")
    peer.ok(
        command="DECLARE",
        subscriber="rated",
        options={"Rate": f"9/{CENTURY}", "OrderKeyRate": f"9/{CENTURY}"},
    )
    peer.ok(command="DECLARE", topic="ordered", subscriber="rated")
    peer.publish(*({"Payload": name, "OrderKey": "g"} for name in ("head", "follower")), topic="ordered")
    peer.subscribe("ordered", "rated").take()
    peer.ok(command="UNSUBSCRIBE", subscriber="rated")
    peer.ok(command="DECLARE", topic="calls", subscriber="c")
    peer.publish(*({"Call": name, "ResultTTL": CENTURY} for name in ("open", "cancelled")), topic="calls")
    peer.ok(command="CANCEL", topic="calls", call="cancelled")
    peer.ok(command="DECLARE", topic="kept", subscriber="k")
    peer.publish("running", topic="kept")
    peer.subscribe("kept", "k", keep="a worker").take()
    peer.ok(command="EXTEND", topic="kept", subscriber="k", keys=[1])
    peer.ok(command="DECLARE", topic="bulk", subscriber="b", options={"Dedupe": True})
    peer.publish(LARGE, topic="bulk")


if __name__ == "__main__":
    folder, port = FOLDER / str(FORMAT_VERSION), unused_port()
    folder.mkdir()
    with closing(Daemon(**config(port)).start()) as daemon:
        fill(daemon.connect(), port)
        daemon.run("backup", daemon.folder / "unused").check_returncode()  # This empties the journal.
        daemon.connect().publish(*({"Key": text, "Payload": text} for text in AHEAD), topic="bulk")
        daemon.stop(signal.SIGKILL)  # The last batch is left written ahead.
        shutil.copytree(
            daemon.folder / "data", folder / "data", ignore=shutil.ignore_patterns("reserve", "LO*")
        )
        daemon.start().run("backup", folder / "backup").check_returncode()
