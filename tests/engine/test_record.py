"""A record's messages, in the forms in which they leave the daemon."""

import pytest

from ppmq.engine.log.record import Record, decode_messages, encode_lines, with_time
from ppmq.protocol.frames import NEVER, Message

KINDS = ["full", "short", "short with keys", "payloads"]


def record_of(kind, count, first=98):
    """And its messages as they must be delivered."""
    offsets, stored, delivered = range(first, first + count), [], []
    for n in offsets:
        key = f"epoch-{n}" if kind in ("short", "payloads") else f'"}}\n{{%b é{n}'
        own = {"payload": f"}}\n{{%d,{n}", "priority": n % 2, "tags": {"Key": "x"} if n % 3 else None}
        if kind == "payloads":
            own = {"payload": own["payload"] if n % 5 else ""}
        delivered.append(Message(key, expires=NEVER, offset=n, **own))
        stored.append(delivered[-1] if kind == "full" else Message(None if kind == "short" else key, **own))
    if kind == "payloads":
        lines = encode_lines([message.payload for message in stored])
    else:
        lines = encode_lines(stored)
        if kind != "full":
            lines = b"".join(line[1:-1] + b"\n" for line in lines.splitlines())
    keys = {"full": [m.key for m in delivered], "short with keys": None}.get(kind, "epoch-")
    return Record(first, count, 10**18, False, keys, lines, kind == "payloads"), delivered


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("count", [1, 2, 5])
def test_a_page_has_a_records_messages_as_they_are_delivered(kind, count):
    record, _ = record_of(kind, count)
    lines = b"".join(record.line(offset) + b"\n" for offset in record.offsets)
    assert record.all_with_time() == with_time(lines, record.published_ns)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("first", [98, 985, 2000, 9970, 9971, 10**12 + 7])
@pytest.mark.parametrize("places", [range(1), range(30), range(3, 15), [1, 2, 29], list(range(1, 30, 2))])
def test_many_messages_are_delivered_as_they_are_singly(kind, first, places):
    record, delivered = record_of(kind, 30, first)
    offsets = [first + place for place in places]
    if isinstance(places, range):
        offsets = range(offsets[0], offsets[-1] + 1)
    expected = [delivered[place] for place in places]
    assert record.json_items(offsets) == b",".join(map(record.line, offsets))
    assert decode_messages(b"[%b]" % record.json_items(offsets)) == expected
    assert record.keys_of(offsets) == list(map(record.key, offsets)) == [m.key for m in expected]
