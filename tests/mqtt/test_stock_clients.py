"""Tests paho-mqtt and Mosquitto's clients on each transport."""

import shutil
import subprocess
from queue import Queue

import pytest
from paho.mqtt.client import CallbackAPIVersion, Client, MQTTv5, MQTTv311

from tests.mqtt.device import OPEN
from tests.network_rig import PASSWORD, Authority, user
from tests.rig import PATIENCE_S, unused_port


def test_paho_gets_every_qos_on_tcp_tls_and_websocket(serve, tmp_path):
    authority, (tcp, tls, ws, wss) = Authority(tmp_path), [unused_port() for _ in range(4)]
    mqtt, http = (
        [{"Listen": f"127.0.0.1:{plain}"}, {"Listen": f"127.0.0.1:{secure}", "Tls": authority.tls}]
        for plain, secure in ((tcp, tls), (ws, wss))
    )
    serve(Mqtt=mqtt, Http=http, Users=[user("ann", **OPEN)])
    payload = bytes(range(256)) * 2000
    for port in (tcp, tls, ws, wss):
        for protocol in (MQTTv311, MQTTv5):
            transport, heard = "websockets" if port in (ws, wss) else "tcp", Queue()
            client = Client(
                CallbackAPIVersion.VERSION2, protocol=protocol, transport=transport, userdata=heard
            )
            client.on_message = lambda _, heard, message: heard.put((message.qos, message.payload))
            client.on_subscribe = lambda _, heard, *rest: heard.put("subscribed")
            client.on_connect = lambda client, *rest: client.subscribe("a/+", 2)
            client.username_pw_set("ann", PASSWORD)
            if port in (tls, wss):
                client.tls_set_context(authority.context())
            client.connect("127.0.0.1", port)
            client.loop_start()
            try:
                assert heard.get(timeout=PATIENCE_S) == "subscribed"
                for qos in range(3):
                    client.publish("a/b", payload, qos).wait_for_publish(PATIENCE_S)
                    assert heard.get(timeout=PATIENCE_S) == (qos, payload)
            finally:
                client.disconnect()
                client.loop_stop()


@pytest.mark.skipif(not shutil.which("mosquitto_sub"), reason="needs the package mosquitto-clients")
def test_mosquittos_clients_find_their_sessions_after_a_kill(broker):
    mq = broker()

    def run(tool, words, stdin=b""):
        command = [f"mosquitto_{tool}", "-h", "127.0.0.1", "-p", str(mq.port), "-q", "2", *words.split()]
        return subprocess.run(
            command, input=stdin, capture_output=True, timeout=PATIENCE_S, check=True
        ).stdout

    for version in ("311", "5"):
        run("sub", f"-V {version} -c -i meter{version} -t t/+ -E")
    run("pub", "-V 311 -t t/a -m 1")
    run("pub", "-V 5 -t t/b -s", b"\xff")
    mq.daemon.restart()
    assert b"2 sessions, 0 connected, 4 queued" in mq.daemon.run("status").stdout
    for version in ("311", "5"):
        assert run("sub", f"-V {version} -c -i meter{version} -t t/+ -v -C 2") == b"t/a 1\nt/b \xff\n"
    assert mq.daemon.counts()["ready"] == 2
