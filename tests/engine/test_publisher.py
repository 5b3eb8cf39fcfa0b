"""Frames that share a turn, and are appended as one batch."""

from itertools import permutations
from random import Random

import pytest

from ppmq.engine.core.access import EVERYTHING, Access
from ppmq.protocol.errors import Refused
from ppmq.protocol.limits import Limits
from ppmq.storage.memory import MemoryStore
from tests.engine.harness import EngineHarness, one_queue
from tests.rig import payloads

KINDS = [
    [{"Payload": "100%"}, {}],
    [{"Key": "given", "Payload": "%b"}],
    [{"Payload": "tagged", "Tags": {"a": "b"}}],
    [{"Payload": "dated", "Expires": "2200-01-01T00:00:00Z"}],
]


@pytest.mark.parametrize("way", [{}, {"receipt": True}], ids=["without receipts", "with receipts"])
@pytest.mark.parametrize("frames", list(permutations(KINDS, 3)))
def test_frames_of_any_kinds_in_one_turn_keep_their_offsets_and_fields(frames, way):
    b = EngineHarness(one_queue())
    confirmed = []
    for number, messages in enumerate(frames):
        fields = {name: str(number) for name in way}
        confirmed += b.admin.tell(topic="t", messages=messages * 4, **fields)["offsets"]
    b.settle()
    b.restart()
    taken, sent = b.connect().subscribe().drain(), [m for messages in frames for m in messages * 4]
    assert [m["Offset"] for m in taken] == confirmed == list(range(1, len(sent) + 1))
    assert [(m["Payload"], m.get("GivenKey"), m.get("Tags")) for m in taken] == [
        (m.get("Payload", ""), m.get("Key"), m.get("Tags")) for m in sent
    ]


@pytest.mark.parametrize("earlier", [[], ["fits"]])
@pytest.mark.parametrize(
    ("limits", "message"),
    [(Limits(payload_bytes=100), {"Payload": "é" * 51}), (Limits(key_bytes=100), {"Key": "é" * 51})],
)
def test_a_lowered_limit_holds_for_a_plain_message_too(limits, message, earlier):
    b = EngineHarness(one_queue(limits=limits))
    for payload in earlier:
        b.admin.tell(topic="t", messages=[{"Payload": payload}])
    with pytest.raises(Refused, match="has 102 bytes; the limit is 100"):
        b.admin.tell(topic="t", messages=[{"Payload": "goes with it"}, message])
    b.admin.tell(topic="t", messages=[{"Payload": "later"}])
    assert payloads(b.connect().subscribe().drain()) == [*earlier, "later"]


def test_a_frame_that_is_too_large_anyway_does_not_mark_the_disk_as_full():
    b = EngineHarness(one_queue(limits=Limits(payload_bytes=200_000)))
    b.store.set_limits(1_000_000, None)
    b.publish(*["x" * 100_000] * 8)
    assert b.admin.ask(topic="t", messages=[{"Payload": "x" * 300_000}])["code"] == "too_large"
    assert not b.store.usage().full


def test_one_frame_settles_whole_deliveries_and_part_of_another_unless_its_epoch_is_old():
    b = EngineHarness(one_queue(subscriber={"BatchSize": 3, "MaxInFlight": 9}))
    epoch = b.publish(*"abcdefghi")["epoch"]
    worker = b.connect().subscribe()
    keys = [message["Key"] for message in worker.take()][:7]
    worker.ok(acks=keys, epoch="old", **worker.queue)
    assert b.counts() == {"in_flight": 9}
    worker.ok(acks=keys, epoch=epoch, **worker.queue)
    b.restart()
    assert b.counts() == {"acked": 7, "ready": 2}


def random_frame(random, number):
    """Most are usual publishes. The others each have something that needs a closer look."""
    message = {"Key": str(random.randrange(30)), "Payload": str(number), "Priority": random.randrange(2)}
    frame = {"id": number, "topic": "t", "messages": [message] * random.choice([1, 1, 3])}
    unusual = [
        {"receipt": str(random.randrange(5))},
        {"receipt": "r" * 5000},
        {"messages": [{**message, "Priority": 2}]},
        {"messages": [{"Payload": "x" * 700}]},
        {"messages": [{"Payload": "once", "IdempotencyKey": "k"}]},
        {"messages": []},
        {"producer": "nobody", "sequence": 1},
        {"identify": True},
        {"history": {"size": 1}},
        {"idempotency_ttl": "1000h"},
        {"command": "NO SUCH"},
        {"subscriber": "nobody", "acks": [1]},
    ]
    return frame | (random.choice(unusual) if random.random() < 0.2 else {"receipt": f"own-{number}"})


@pytest.mark.parametrize("topic", [{}, {"Dedupe": True}, {"MaxQueued": 400}], ids=str)
def test_frames_that_share_a_turn_fare_as_they_would_alone(topic):
    def outcomes(frames_a_turn):
        settings = one_queue(
            {"Priorities": 2, **topic}, {"BatchSize": 1000}, limits=Limits(payload_bytes=600)
        )
        b, random, replies = EngineHarness(settings), Random(1), []
        rights = [EVERYTHING] * 8 + [Access("may", publish=("t",)), Access("may not", publish=("u",))]
        callers = [b.connect(access) for access in rights]
        for number in range(1, 600):
            try:
                replies.append(random.choice(callers).tell(**random_frame(random, number)) | {"epoch": ""})
            except Refused as refusal:
                replies.append(refusal.code)
            if number % frames_a_turn == 0:
                b.settle()
        b.settle()
        b.restart()
        taken = b.connect().subscribe().drain()
        return replies, [(m["Offset"], m["Payload"], "Publisher" in m) for m in taken]

    assert outcomes(100) == outcomes(1)


def test_small_frames_that_share_a_turn_stop_at_the_limit_of_the_disk():
    b, replies = EngineHarness(one_queue(), MemoryStore(max_bytes=60_000)), []
    frames = (b.admin.tell(id=1, topic="t", messages=[{"Payload": "x" * 200}]) for _ in range(1000))
    with pytest.raises(Refused) as refusal:
        replies.extend(frames)
    assert (refusal.value.code, 150 < len(replies) < 300) == ("disk_full", True)
