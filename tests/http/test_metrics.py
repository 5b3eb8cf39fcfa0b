import http.client
import re
import shutil
import subprocess
from base64 import b64encode
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.mqtt.device import Device
from tests.network_rig import PASSWORD, user
from tests.rig import eventually, unused_port

ALERTS = Path(__file__).parents[2] / "examples" / "alerts.yml"
OPEN = {"Anonymous": {"Monitor": True}}
PIPELINE = {"Name": "p", "From": "t", "To": {"Parquet": "table"}}


def fetch(daemon, path, name=None):
    login = {"Authorization": "Basic " + b64encode(f"{name}:{PASSWORD}".encode()).decode()} if name else {}
    connection = http.client.HTTPConnection(daemon.address, timeout=30)
    connection.request("GET", path, headers=login)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def samples(daemon):
    families = text_string_to_metric_families(fetch(daemon, "/metrics")[1])
    return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}


def promtool(*words, stdin=None):
    if not shutil.which("promtool"):
        pytest.skip("needs promtool, of the package prometheus")
    done = subprocess.run(["promtool", *words], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_they_count_each_state_under_names_that_stay_text(site):
    daemon, odd = site(**OPEN), 'a"b\\c{d} é'
    daemon.ask(command="DECLARE", topic=odd, subscriber="s")
    daemon.ask(command="DECLARE", topic=odd, cursor="x")
    worker = daemon.connect()
    worker.publish(*"abcde", {"Payload": "f", "Delay": "1h"}, topic=odd)
    worker.subscribe(odd, max_in_flight=3)
    worker.ok(acks=[1], command="NACK", keys=[2], dead=True, **worker.queue)
    worker.ask(command="NO_SUCH")
    found = samples(daemon)
    states = {
        state: found["ppmq_queue_messages", *sorted([odd, "s", state])] for state in ("dead", "delayed")
    }
    assert states == {"dead": 1, "delayed": 1}
    assert found["ppmq_queue_acked_total", odd, "s"] == found["ppmq_queue_workers", odd, "s"] == 1
    assert found["ppmq_queue_oldest_age_seconds", odd, "s"] > 0
    assert found["ppmq_cursor_lag_messages", odd, "x"] == 6
    assert found["ppmq_refused_frames_total", "unknown_command"] == 1


def test_an_mqtt_session_that_is_away_is_counted_and_why_admits_to_it(site):
    port = unused_port()
    daemon = site(Mqtt={"Listen": f"127.0.0.1:{port}"}, Anonymous={"Monitor": True, "Subscribe": ["#"]})
    device = Device(port).connect("away", clean=False, SessionExpiryInterval=600)
    device.subscribe("t/#")
    device.close()
    daemon.connect().publish("x" * 100)
    found = samples(daemon)
    assert found["ppmq_mqtt_size_bytes",] >= 100
    assert found["ppmq_mqtt_dropped_total", "queue_full"] == 0
    assert b"Not searched: MQTT sessions" in daemon.run("why", "t", "k").stdout


def test_many_topics_do_not_crowd_out_a_queue(site):
    daemon = site(**OPEN, Patterns=[{"Name": "chat/+"}])
    publisher = daemon.connect()
    for number in range(1100):
        publisher.send(topic=f"chat/{number}", messages=[{"Payload": "x"}])
    publisher.ok()
    found = samples(daemon)
    assert sum(key[0] == "ppmq_topic_size_bytes" for key in found) == 1000
    assert found["ppmq_topics_omitted",] == 101
    assert ("ppmq_queue_workers", "s", "t") in found


def test_monitoring_needs_its_right(site):
    daemon = site(Users=[user("watcher", Monitor=True), user("probe", Publish=["#"])])
    for path, refusal in {"/": 401, "/stats": 403, "/metrics": 403}.items():
        assert [fetch(daemon, path, name)[0] for name in (None, "probe", "watcher")] == [401, refusal, 200]


def test_a_failed_pipeline_shows_to_monitors_and_its_error_only_to_readers(site):
    users = [user("watcher", Monitor=True), user("reader", Monitor=True, Subscribe=["t/#"])]
    daemon = site(**OPEN, Users=users, Pipelines=[PIPELINE])
    health = {"state": "failed", "topics": ["t"], "error": "a secret", "error_ns": 1, "read": 7}
    daemon.ask(command="REPORT", topic="t", cursor="p", health=health)
    found = samples(daemon)
    assert [found["ppmq_pipeline_state", *sorted(("p", state))] for state in ("failed", "running")] == [1, 0]
    assert found["ppmq_pipeline_read_total", "p"] == 7
    pages = (("/metrics", "reader"), ("/stats", "watcher"), ("/stats", "reader"))
    assert ["a secret" in fetch(daemon, *page)[1] for page in pages] == [False, False, True]
    status = daemon.run("status").stdout.decode()
    assert "! t: pipeline 'p' has failed: a secret" in status
    assert re.search(r"\np +failed +0 +- +7 ", status)


def test_promtool_accepts_the_metrics_and_the_alerts_that_use_them(site):
    limits = {"MaxDiskBytes": "1GB", "topic": {"MaxQueued": 9}, "Pipelines": [PIPELINE]}
    daemon = site(**OPEN, **limits, subscriber={"Socket": "/nonexistent/s"})
    daemon.ask(command="REPORT", topic="t", cursor="p", health={"state": "running", "last_batch_ns": 1})
    daemon.ask(command="DECLARE", topic="t", cursor="x")
    daemon.connect().publish("x")
    eventually(lambda: samples(daemon).get(("ppmq_subscriber_down", "s")))
    promtool("check", "metrics", stdin=fetch(daemon, "/metrics")[1])
    promtool("check", "rules", str(ALERTS))
    promtool("test", "rules", str(Path(__file__).with_name("alerts_test.yml")))
    assert set(re.findall(r"ppmq_\w+", ALERTS.read_text())) <= {key[0] for key in samples(daemon)}
