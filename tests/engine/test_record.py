"""A record's messages, in the forms in which they leave the daemon."""

import pytest

from ppmq.engine.record import Record, bare_lines, decode_messages, encode_lines, timed
from ppmq.protocol.frames import NEVER, Message

KINDS = ["whole", "bare", "bare with keys", "payloads"]


def record_of(kind, count, first=98):
    """And its messages as they must be delivered."""
    offsets, stored, delivered = range(first, first + count), [], []
    for n in offsets:
        key = f"epoch-{n}" if kind in ("bare", "payloads") else f'"}}\n{{%b é{n}'
        own = {"payload": f"}}\n{{%d,{n}", "priority": n % 2, "tags": {"Key": "x"} if n % 3 else None}
        if kind == "payloads":
            own = {"payload": own["payload"] if n % 5 else ""}
        delivered.append(Message(key, expires=NEVER, offset=n, **own))
        stored.append(delivered[-1] if kind == "whole" else Message(None if kind == "bare" else key, **own))
    if kind == "payloads":
        lines = encode_lines([message.payload for message in stored])
    else:
        lines = encode_lines(stored) if kind == "whole" else bare_lines(stored)
    naming = {"whole": [m.key for m in delivered], "bare with keys": None}.get(kind, "epoch-")
    return Record(first, count, 10**18, False, naming, lines, kind == "payloads"), delivered


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_page_has_a_records_messages_as_they_are_delivered(kind, count):
    record, _ = record_of(kind, count)
    lines = b"".join(record.line(offset) + b"\n" for offset in record.offsets)
    assert record.timed_body() == timed(lines, record.published_ns)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("first", [98, 985, 2000, 9970, 9971, 10**12 + 7])
@pytest.mark.parametrize("places", [range(1), range(30), range(3, 15), [1, 2, 29], list(range(1, 30, 2))])
def test_many_messages_are_delivered_as_they_are_singly(kind, first, places):
    record, delivered = record_of(kind, 30, first)
    offsets = [first + place for place in places]
    if isinstance(places, range):
        offsets = range(offsets[0], offsets[-1] + 1)
    expected = [delivered[place] for place in places]
    assert record.joined(offsets) == b",".join(map(record.line, offsets))
    assert decode_messages(b"[%b]" % record.joined(offsets)) == expected
    assert record.keys_of(offsets) == list(map(record.key, offsets)) == [m.key for m in expected]
