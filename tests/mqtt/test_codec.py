"""Tests the codec and the state machine in this process: whole, byte by byte, and under seeded fuzzing."""

import random
import time
from functools import cache
from unittest.mock import Mock

import pytest

from ppmq.config.listeners import MqttSettings
from ppmq.config.settings import Settings
from ppmq.config.users import Rights
from ppmq.engine.engine import Engine
from ppmq.mqtt.codec import packets, wire
from ppmq.mqtt.codec.properties import Property
from ppmq.mqtt.state_machine import MqttStateMachine, Stage
from ppmq.storage.memory import MemoryStore
from tests.mqtt.device import connect_packet, packed, packet, publish_packet, text

LISTENER = MqttSettings(":1883")
SETTINGS = Settings("", "mem", mqtt=(LISTENER,), anonymous=Rights(publish=("#",), subscribe=("#",)))


class WillingConnection:
    def proven_user(self):
        return None

    def __getattr__(self, name):
        return lambda *arguments: True


@cache
def script(version, client_id="c"):
    none = b"\0" * (version == 5)
    extras = {
        "UserProperty": [("a", "b")],
        "ResponseTopic": "r",
        "MessageExpiryInterval": 99,
        "TopicAlias": 1,
    }
    return [
        connect_packet(client_id, version, False, 9, ("a/will", "x", {}), SessionExpiryInterval=99),
        packet(0x82, b"\0\1" + none + text("a/#") + b"\2" + text("$share/g/a/+") + b"\1"),
        publish_packet("a/b", b"\xff" * 200, 2, 1, True, version, **extras),
        publish_packet("a/c", "x", 1, 2, False, version),
        publish_packet("a/d", "x", 0, 0, False, version),
        *(packet(first_byte, bytes([0, id])) for first_byte in (0x62, 0x50, 0x70, 0x40) for id in (1, 2)),
        packet(0xA2, b"\0\3" + none + text("a/#")),
        packet(0xC0),
        packet(0xE0, b"\4" + packed(14, ReasonString="bye") if version == 5 else b""),
    ]


def feed(engine, pieces):
    """Returns what the client was sent."""
    machine, sessions = MqttStateMachine(WillingConnection(), LISTENER), engine.state.sessions
    for piece in pieces:
        machine.framer.feed(piece)
        while machine.has_work():
            machine.work(sessions, SETTINGS.limits)
            engine.run_turn(lambda: None)
        if machine.stage is Stage.OVER:
            break
    machine.end(sessions, None)
    return machine.encoder.take()


def new_engine():
    return Engine(MemoryStore(None), SETTINGS, time, Mock())


@pytest.mark.parametrize("version", [4, 5])
def test_packets_mean_the_same_whole_and_byte_by_byte(version):
    sent = script(version)
    data = b"".join(sent)
    framer = wire.PacketFramer()
    framer.feed(data)
    assert [wire.packet(*each) for each in framer.take(100, 1000)] == sent
    answers = feed(new_engine(), sent)
    assert b"\xff" * 200 in answers
    assert feed(new_engine(), [bytes([byte]) for byte in data]) == answers


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize("qos", [0, 1])
def test_publishes_in_a_row_mean_the_same_as_one_at_a_time(version, qos):
    odd = [("a/b", b"\xff", {}), ("a/bc", "x", {}), ("a/b", "", {}), ("a/b", "x", {"retain": True})]
    odd += [("a/b", "x", {"ContentType": "c"}), ("$denied", "x", {"qos": 0}), ("a/b", "x", {"qos": 1 - qos})]
    sent = [connect_packet("c", version), packet(0x82, b"\0\1" + b"\0" * (version == 5) + text("#") + b"\1")]
    for name, payload, options in odd:
        sent += [publish_packet("a/b", f"é{id}", qos, id, version=version) for id in range(250, 260)]
        sent.append(publish_packet(name, payload, **{"qos": qos, "version": version, **options}))

    def answers(pieces):
        framer = wire.PacketFramer()
        framer.feed(feed(new_engine(), pieces))
        return sorted(framer.take(1000, 1000), key=lambda each: each[0])

    assert len(in_a_row := answers([*sent[:2], b"".join(sent[2:])])) > 75
    assert in_a_row == answers(sent)


@pytest.mark.parametrize("size", [0, 120, 16_380, 2_097_150])
def test_what_paho_encodes_is_read_back(size):
    framer = wire.PacketFramer()
    framer.feed(publish_packet("a/é", bytes(size), 2, 65535, True, CorrelationData=b"\0", ContentType="é"))
    [(first_byte, body)] = framer.take(1, 1 << 22)
    found = {Property.CORRELATION_DATA: b"\0", Property.CONTENT_TYPE: "é"}
    expected = packets.Publish("a/é".encode(), bytes(size), 2, True, 65535, found)
    assert packets.publish(first_byte, body, 5) == expected


@pytest.mark.parametrize("version", [4, 5])
def test_damaged_packets_never_upset_the_engine(version):
    rng, engine = random.Random(version), new_engine()
    for _ in range(600):
        first, *rest = script(version, rng.choice("abc"))
        pieces = [bytearray(piece) for piece in (first, *rng.choices(rest, k=8))]
        for piece in rng.sample(pieces, rng.randint(1, 2)):
            at = rng.randrange(min(len(piece), 48))
            piece[at : at + rng.choice((0, 1, 1, 1, 3))] = rng.randbytes(rng.choice((0, 1, 1, 1)))
        feed(engine, pieces)
    while engine.state.context.background:
        engine.run_turn(lambda: None)
    stats = engine.state.sessions.stats(None, None)[0]["mqtt"]
    assert {"malformed_packet", "protocol_error"} <= stats["refused"].keys()
    assert stats["acked"] > 0
    queues = engine.state.sessions.router.queues
    assert stats["queued"] == sum(map(queues.size, engine.state.sessions.by_id.values()))
