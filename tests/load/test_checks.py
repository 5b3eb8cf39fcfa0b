"""Each check of the load can fail. Frames are changed on their way, as if the daemon had mishandled them."""

from contextlib import closing

import pytest

from ppmq import Task
from tests.forked import ForkedDaemon
from tests.load import Load, single_config, target
from tests.load.cursor import Cursor
from tests.load.frames import Frames
from tests.load.groups import Groups
from tests.load.keyed import Keyed
from tests.load.mqtt import MqttSession
from tests.load.tasks import Tasks
from tests.mqtt.device import Device
from tests.rig import Peer


def change_frames(change):
    def plant(monkeypatch):
        send = Peer.send
        monkeypatch.setattr(Peer, "send", lambda peer, **frame: send(peer, **frame | change(frame)))

    return plant


def change_messages(change):
    return change_frames(lambda frame: {"messages": [*map(change, frame.get("messages", []))]})


def expire_one(message):
    return message | {"Expires": "2001-01-01T00:00:00Z"} if message["Key"] == "1-1" else message


def store_a_frame_twice(monkeypatch):
    ask = Peer.ask

    def twice(peer, **frame):
        if frame.get("receipt") == "r2":
            ask(peer, **frame | {"receipt": "forgotten"})
        return ask(peer, **frame)

    monkeypatch.setattr(Peer, "ask", twice)


def replace_call(replaced, *numbers):
    def plant(monkeypatch):
        def spoiled(task, number):
            calls = [enqueue(task, each) for each in (numbers if number == replaced else [number])]
            return calls[0]

        enqueue = Task.enqueue
        monkeypatch.setattr(Task, "enqueue", spoiled)

    return plant


def lose_an_mqtt_message(monkeypatch):
    publish = Device.publish
    monkeypatch.setattr(
        Device, "publish", lambda device, name, text: publish(device, "void" if text == "3" else name, text)
    )


MISHAPS = {
    "lost": ([Frames], change_messages(expire_one), "a confirmed message was lost"),
    "ack": (
        [Frames],
        change_frames(lambda frame: {"acks": frame.get("acks", [])[1:]}),
        "after a confirmed ack",
    ),
    "doubled": ([Keyed], store_a_frame_twice, "stored twice"),
    "wrong key": (
        [Keyed],
        change_messages(lambda message: message | {"Key": message["Key"][:2]}),
        "the latest version of a key never came",
    ),
    "cursor": (
        [Keyed, Cursor],
        change_frames(lambda frame: {"offset": 0} if frame.get("command") == "ADVANCE" else {}),
        "not where it was left",
    ),
    "group": (
        [Groups],
        change_messages(lambda message: message | {"OrderKey": ""}),
        "before the one ahead of it",
    ),
    "result": ([Tasks], replace_call(1, 2), "call 1 has a wrong result"),
    "task order": ([Tasks], replace_call(9, 9, 1), "ran after a later one"),
    "doubled call": ([Tasks], replace_call(1, 1, 1), "lost or doubled"),
    "session": ([MqttSession], lose_an_mqtt_message, "skipped or overtaken"),
}


@pytest.mark.parametrize(("kinds", "plant", "complaint"), MISHAPS.values(), ids=MISHAPS)
def test_the_load_notices(kinds, plant, complaint, monkeypatch):
    def run(daemon):
        with Load([daemon.start()], kinds).running() as load:
            load.goes_on(5)
            daemon.restart()
            load.goes_on(5)

    plant(monkeypatch)
    with (
        closing(ForkedDaemon(**single_config(kinds))) as daemon,
        pytest.raises(AssertionError, match=complaint),
    ):
        run(daemon)


def test_a_connection_that_falls_silent_is_not_replaced(monkeypatch):
    monkeypatch.setattr(target, "PATIENCE_S", 0.05)
    with closing(ForkedDaemon()) as daemon, pytest.raises(TimeoutError):
        target.Target([daemon.start()], 0, 0).keep_connected(Peer.read)
