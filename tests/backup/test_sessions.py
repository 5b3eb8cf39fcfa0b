"""MQTT's sessions in a backup."""

import queue

from paho.mqtt import client as paho
from paho.mqtt import publish

from ppmq.backup import file
from ppmq.backup.verifying import verify
from ppmq.engine.core import keys
from ppmq.storage.chunks import walk
from ppmq.storage.memory import MemoryStore
from tests.rig import PATIENCE_S, unused_port


def device(port, heard):
    """It keeps its session, and acknowledges nothing."""
    client = paho.Client(paho.CallbackAPIVersion.VERSION2, "device", clean_session=False, manual_ack=True)
    client.on_subscribe = lambda *_: heard.put("subscribed")
    client.on_message = lambda _, __, message: heard.put(message.payload)
    client.connect("127.0.0.1", port)
    client.loop_start()
    return client


def findings_without(pairs, is_lost):
    store = MemoryStore()
    store.write({key: value for key, value in pairs if not is_lost(key)})
    return "\n".join(verify(store).findings)


def test_a_session_is_verified_and_restored_with_its_queue(serve, tmp_path):
    port, heard, copy = unused_port(), queue.Queue(), tmp_path / "copy"
    daemon = serve(Mqtt={"Listen": f"127.0.0.1:{port}"}, Anonymous={"Publish": ["#"], "Subscribe": ["#"]})
    client = device(port, heard)
    client.subscribe("home/#", 1)
    assert heard.get(timeout=PATIENCE_S) == "subscribed"
    publish.single("home/a", "in flight", 1, hostname="127.0.0.1", port=port)
    assert heard.get(timeout=PATIENCE_S) == b"in flight"
    client.disconnect()
    client.loop_stop()
    publish.single("home/b", "waiting", 1, retain=True, hostname="127.0.0.1", port=port)
    daemon.run("backup", str(copy))
    daemon.stop()

    with file.read(copy) as backup:
        assert verify(backup).findings == []
        pairs = list(walk(backup))
    for is_lost, finding in [
        (lambda key: key[9:] == keys.WINDOW, "session 'device': its messages in flight are not"),
        (lambda key: key == keys.SESSIONS + b"device", "session 'device': it is missing"),
        (lambda key: key[9:10] == keys.RECORDS, "the MQTT sessions: record 1 is missing"),
        (lambda key: key.startswith(keys.RETAINED_COUNTS), "the count of retained messages of user"),
    ]:
        assert finding in findings_without(pairs, is_lost)

    daemon.settings["DataPath"] = str(tmp_path / "empty")
    daemon.write_config()
    daemon.run("restore", str(copy))
    daemon.start()
    client = device(port, heard)
    assert [heard.get(timeout=PATIENCE_S) for _ in range(2)] == [b"in flight", b"waiting"]
    client.disconnect()
    client.loop_stop()
