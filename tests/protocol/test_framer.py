import json
import tracemalloc
from typing import NamedTuple

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect

from ppmq.protocol import framer as framer_module
from ppmq.protocol import scanner as scanner_module
from ppmq.protocol.fast_frame import FastFrame, writable
from ppmq.protocol.framer import BadFrame, Framer
from ppmq.protocol.frames import Frame, Message, Position
from ppmq.protocol.limits import MIB, Limits

ONE = Frame(topic="t", messages=[Message(payload="x")])
NEXT = b'{"id":"next"}\n'
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


class Refusal(NamedTuple):
    code: str
    id: object
    fatal: bool
    message: str


def as_frame(frame):
    if not isinstance(frame, FastFrame):
        return frame
    frame = Frame(**msgspec.structs.asdict(frame))
    if frame.messages:
        frame.messages = writable(frame.messages)
    return frame


def read_pieces(pieces, lone=False, **limits):
    framer = Framer(Limits(**limits))
    events = []
    for piece in pieces:
        if lone and not framer.buffered_bytes and (frame := framer.decode_single(piece)):
            events.append(as_frame(frame))
        else:
            framer.feed(piece)
        while True:
            try:
                frame = framer.pull()
            except BadFrame as error:
                events.append(Refusal(error.code, error.id, error.fatal, error.message))
                if error.fatal:
                    return events
                continue
            if frame is None:
                break
            events.append(as_frame(frame))
    return events


def cut(wire, size):
    return (wire[start : start + size] for start in range(0, len(wire), size))


def outcomes(events):
    return [event[:3] if isinstance(event, Refusal) else event for event in events]


def read(wire, **limits):
    """Read it whole, and check that byte by byte gives the same."""
    events = read_pieces([wire], **limits)
    assert outcomes(read_pieces(cut(wire, 1), **limits)) == outcomes(events)
    assert outcomes(read_pieces(wire.splitlines(keepends=True), lone=True, **limits)) == outcomes(events)
    return events


@pytest.mark.parametrize(
    "wire",
    [
        b'{"topic":"t","messages":[{"Payload":"x"}]}\n',
        b'{"topic":"t","messages":[{"Payload":"x"}]}',
        b'\xef\xbb\xbf{"topic":"t","messages":[{"Payload":"x"}]}\r\n',
        b'\n\r\n \t{\n "topic" : "t",\r\n\t"messages": [\n{"Payload": "x"}\n]\n}\n\n',
        b'{"TOPIC":"t","Messages":[{"pAYLOAD":"x"}]}\n',
        b'{"\\u0074opic":"t","messages":[{"Payload":"x"}]}\n',
        b'{"topic":"t","acks":null,"dead":null,"messages":[null,{"Payload":"x","Priority":null}]}\n',
        b'{"topic":"t","Topic":null,"messages":[{"Payload":"x"}]}\n',
        b'{"topic":"t","messages":[{"Payload":"x","other":[-1.5e+999,true,{"a":"}\\"]"}]}],"\xff":1}\n',
        b'{"topic":"t","big":123456789012345678901234567890,"messages":[{"Payload":"x"}]}\n',
        b'null\n{"topic":"t","messages":[{"Payload":"x"}]}',
    ],
)
def test_frames_are_read_as_go_reads_them(wire):
    assert read(wire) == [ONE]


def test_frames_need_nothing_between_them():
    assert read(b'{}{"id":1} {"id":2}\n{"id":3}\n{"id":4}{"id"') == [Frame(id=n or None) for n in range(5)]


@pytest.mark.parametrize(
    ("written", "payload"),
    [
        (b"a\xffb", "a\ufffdb"),
        (b"\xc3", "\ufffd"),
        (rb"\ud800", "\ufffd"),
        (rb"\uDC00\uD800x", "\ufffd\ufffdx"),
        (rb"\ud800\ud83d\ude00\ude00", "\ufffd\U0001f600\ufffd"),
        (rb"\\ud83d\ude00", "\\ud83d\ufffd"),
        (rb"\\\"}\\", '\\"}\\'),
        ("é😀\ufeff".encode(), "é😀\ufeff"),
    ],
)
@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_text_that_is_not_unicode_becomes_the_replacement_character(written, payload, ending):
    [frame] = read(b'{"messages":[{"Payload":"%b"}]}' % written + ending)
    assert frame.messages == [Message(payload=payload)]


def test_the_names_of_tags_and_options_keep_their_case():
    wire = (
        b'{"MESSAGES":[{"tags":{"KEY":"a","key":"b","gone":null}}],"Since":{"OFFSET":3},'
        b'"OPTIONS":{"Topic":[null,{"ID":null}]}}\n'
    )
    messages = [Message(tags={"KEY": "a", "key": "b"})]
    assert read(wire) == [
        Frame(messages=messages, since=Position(3), options={"Topic": [None, {"ID": None}]})
    ]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        (b'"topic":5', "topic: expected str, got int"),
        (b'"messages":"secret"', "messages:"),
        (b'"messages":[{},{"Payload":["secret"]}]', "messages[1].Payload:"),
        (b'"messages":[{"priority":"secret"}]', "messages[0].Priority:"),
        (b'"messages":[{"Priority":1.5}]', "messages[0].Priority:"),
        (b'"messages":[{"Tags":{"secret":1}}]', "messages[0].Tags"),
        (b'"acks":[true]', "acks[0]:"),
        (b'"acks":[9223372036854775808]', "acks[0]:"),
        (b'"since":{"offset":-9223372036854775809}', "since.offset:"),
        (b'"options":{"a":[9223372036854775808]}', "options:"),
        (b'"limit":' + b"9" * 5000, "out of range"),
    ],
)
def test_a_wrong_type_names_the_field_keeps_the_id_and_stops_nothing(fields, named):
    refusal, following = read(b'{%b,"ID":7}\n' % fields + NEXT)
    assert refusal[:3] == ("invalid", 7, False)
    assert named in refusal.message
    assert "secret" not in refusal.message
    assert following.id == "next"


@pytest.mark.parametrize("wire", [b'{"id":1.5}', b'{"id":{}}', b'{"id":9223372036854775808}', b"[{}]"])
def test_a_frame_without_a_readable_id_is_refused_without_one(wire):
    assert outcomes(read(wire + NEXT)) == [("invalid", None, False), Frame(id="next")]


def test_every_integer_of_a_frame_is_bounded_to_64_bits():
    def integers(kind):
        if isinstance(kind, inspect.IntType):
            yield kind
        children = [field.type for field in getattr(kind, "fields", ())] + list(getattr(kind, "types", ()))
        children += [getattr(kind, name) for name in ("item_type", "value_type") if hasattr(kind, name)]
        for child in children:
            yield from integers(child)

    assert {(kind.ge, kind.le) for kind in integers(inspect.type_info(Frame))} == {(-(2**63), 2**63 - 1)}


@pytest.mark.parametrize(
    "wire",
    [
        b"GET / HTTP/1.1\r\n",
        b"\xff\xfe{\0",
        b"}",
        b"{not json",
        b'{"id":1,"topic":secret}\n',
        b'{"id":1,"topic":"t",}\n',
        b'{"id":1,"acks":[1}',
        b'{"id":1,"messages":[{"Payload":"secret\n',
        b'{"id":1,"messages":[{"Payload":"' + b"secret" * 700 + b"\n",
        b'{"id":1,"topic":5,"other":[01]}\n',
        b'{"id":1,"topic":"\\x"}\n',
        b'{"id":1,"limit":NaN}\n',
    ],
    ids=lambda wire: repr(wire[:40]),
)
def test_broken_json_is_fatal_at_once_and_spares_the_frame_before_it(wire):
    before, refusal = read(NEXT + wire)
    assert before.id == "next"
    assert refusal[:3] == ("invalid", None, True)
    assert "secret" not in refusal.message


def test_nothing_is_read_after_a_fatal_frame():
    framer = Framer(Limits())
    framer.feed(b'{"a":b}\n' + NEXT)
    for _ in range(2):
        with pytest.raises(BadFrame, match="broken JSON"):
            framer.pull()


@pytest.mark.parametrize("ending", [b"", b"\n", b"\r\n"])
def test_a_frame_may_have_exactly_frame_bytes(ending):
    wire = b'{"id":7,"topic":"t"}'
    assert read(wire + ending, frame_bytes=len(wire)) == [Frame(id=7, topic="t")]
    assert outcomes(read(wire + ending, frame_bytes=len(wire) - 1)) == [("too_large", 7, True)]


def test_the_limit_can_be_raised_between_frames_that_arrived_together():
    framer = Framer(Limits())
    framer.limit_bytes = 20
    long = b'{"topic":"%b"}\n' % (b"t" * 50)
    framer.feed(NEXT + long + long)
    assert framer.pull().id == "next"
    framer.limit_bytes = 100
    assert framer.pull().topic == "t" * 50
    framer.limit_bytes = 20
    with pytest.raises(BadFrame, match="FrameBytesBeforeAuth"):
        framer.pull()


@pytest.mark.parametrize(
    ("field", "item", "most"),
    [(b"messages", b"{}", 50), (b"acks", b"1", 10_000), (b"KEYS", b'"k"', 50), (b"parts", b'""', 50)],
)
def test_a_list_may_have_exactly_frame_messages_entries_and_acks_their_assured_number(field, item, most):
    fits, over = (b'{"%b":[%b],"id":7}\n' % (field, b",".join([item] * n)) for n in (most, most + 1))
    assert outcomes(read(over + fits, frame_messages=50)) == [("too_large", 7, False), *read(fits)]


@pytest.mark.parametrize("field", [b"options", b"unknown"])
@pytest.mark.parametrize("depth", [33, 5000])
@pytest.mark.parametrize("frame", [b'{"id":7,"%b":%b}\n', b'{"%b":%b,"id":7}\n'])
def test_nesting_past_the_limit_is_refused_and_stops_nothing(field, depth, frame):
    fits, over = (frame % (field, b'{"a":' * (n - 1) + b"1" + b"}" * (n - 1)) for n in (32, depth))
    refusal, following = read(over + fits)
    assert refusal[:3] == ("too_large", 7, False)
    assert following.id == 7


def test_brackets_and_commas_in_a_payload_count_for_nothing():
    payload = '[{,"' * 20_000
    wire = msgspec.json.encode(Frame(messages=[Message(payload=payload)]))
    [frame] = read_pieces(cut(wire, 999), frame_messages=1)
    assert frame.messages[0].payload == payload


@pytest.mark.parametrize(
    ("frame", "item"),
    [
        (b'{"messages":[%b{}],"id":7}\n', b"{},"),
        (b'{"acks":[%b1],"id":7}\n', b'"ab",'),
        (b'{"unknown":[%b1],"id":7}\n', b"[[[[[[]]]]]],"),
        (b'{"options":{"a":[%b1]},"id":7}\n', b"[],"),
    ],
)
def test_a_flood_of_small_values_is_refused_before_it_is_decoded(frame, item):
    wire = frame % (item * (MIB // len(item)))
    tracemalloc.start()
    events = read_pieces([wire], frame_messages=1000)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert outcomes(events) == [("too_large", 7, False)]
    assert peak_bytes < 5 * len(wire)


@pytest.mark.parametrize("size", [7, 1000, 10**9])
@pytest.mark.parametrize(
    "wire",
    [
        b'{"id":1}' * 20_000 + b"\n",
        b'{"messages":[{"Payload":"%b"}]}' % (b'\\"}' * 50_000),
        json.dumps({"messages": [{"Payload": "x"}] * 4000}, indent=2).encode(),
    ],
    ids=["back-to-back", "one-long-string", "many-lines"],
)
def test_each_byte_is_looked_at_a_bounded_number_of_times(monkeypatch, wire, size):
    looked_at = []
    for module, name in [
        (scanner_module, "_outside_strings"),
        (framer_module, "_typed"),
        (framer_module, "_check_beginning"),
    ]:
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda data, real=real: (looked_at.append(len(data)), real(data))[1]
        )
    assert all(isinstance(event, Frame) for event in read_pieces(cut(wire, size)))
    assert len(wire) < sum(looked_at) < 50 * len(wire)


def test_a_clean_line_is_never_scanned_even_after_an_odd_one(monkeypatch):
    framer = Framer(Limits())
    framer.feed(b'{"ID":1}\r\n\n' + NEXT)
    assert framer.pull().id == 1
    monkeypatch.delattr(framer_module, "Scanner")
    assert framer.pull().id == "next"


def test_the_framer_copies_its_input_and_says_what_it_holds():
    framer = Framer(Limits())
    reused = bytearray(b'{"id":1}\n{"ID":22} \n{"id":')
    framer.feed(memoryview(reused))
    reused[:] = bytes(len(reused))
    assert (framer.pull().id, framer.frame_bytes) == (1, 8)
    assert (framer.pull().id, framer.frame_bytes) == (22, 9)
    assert (framer.pull(), framer.buffered_bytes) == (None, 6)
    framer.feed(b"3}  \n")
    assert (framer.pull().id, framer.pull(), framer.buffered_bytes) == (3, None, 0)


texts = st.text('a"\\{}[],\n\0 é😀u', max_size=12) | st.text(max_size=5) | st.just('\\"]' * 150)
messages = st.builds(
    Message,
    key=st.none() | texts,
    payload=texts,
    priority=st.integers(0, 9),
    tags=st.none() | st.dictionaries(texts, texts, max_size=2),
)
frames = st.builds(
    Frame,
    id=st.none() | st.integers(-(2**63), 2**63 - 1) | texts,
    messages=st.none() | st.lists(messages, max_size=3),
    acks=st.none() | st.lists(texts | st.integers(0, 99), max_size=3),
)
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


@st.composite
def spelled(draw):
    """A frame, and one of the ways to write it."""
    frame = draw(frames)
    case = draw(st.sampled_from([str, str.upper, str.lower]))
    extra = draw(st.dictionaries(st.just("unknown"), anything))

    def respell(fields):
        return {case(name): value for name, value in fields.items()} | extra

    fields = msgspec.to_builtins(frame)
    if frame.messages:
        fields["messages"] = [respell(message) for message in fields["messages"]]
    indent = draw(st.sampled_from([None, 0, "\t"]))
    text = json.dumps(respell(fields), indent=indent, ensure_ascii=draw(st.booleans()))
    return frame, (text + draw(st.sampled_from(["", "\n", "\r\n", " \n\n"]))).encode()


@seeded
@given(st.lists(spelled(), max_size=4), st.integers(2, 300))
def test_any_spelling_split_anywhere_gives_the_same_frames(stream, size):
    wire = b"".join(written for _, written in stream)
    assert read(wire) == read_pieces(cut(wire, size)) == [frame for frame, _ in stream]


@seeded
@given(st.dictionaries(st.sampled_from(Frame.__struct_encode_fields__[1:]), anything, max_size=3))
def test_well_formed_json_is_answered_by_its_id_and_is_never_fatal(fields):
    first, following = read(json.dumps({**fields, "id": 7}).encode() + b"\n" + NEXT)
    assert (first.id, following.id) == (7, "next")


@seeded
@given(spelled(), st.data())
def test_a_damaged_frame_is_read_only_if_it_is_still_json(frame_and_wire, data):
    wire = bytearray(frame_and_wire[1])
    start = data.draw(st.integers(0, len(wire)))
    damage = st.sampled_from([b"", b'"', b"\\", b"\\u", b"\\ud800", b"{", b"]", b",", b"\n", b"\xff", b"-"])
    wire[start : start + data.draw(st.integers(0, 3))] = data.draw(damage | st.binary(max_size=3))
    for events in (read_pieces([wire]), read_pieces(cut(wire, 1))):
        try:
            json.JSONDecoder().raw_decode(wire.decode(errors="replace").lstrip())
        except ValueError:
            assert not events or events[0].fatal
        else:
            assert isinstance(events[0], Frame) or not events[0].fatal or not wire.lstrip().startswith(b"{")
