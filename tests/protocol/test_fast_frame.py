"""What decoding a frame as a FastFrame proves."""

import pytest
from msgspec import ValidationError, json, structs

from ppmq.protocol.fast_frame import FAST_KEY_BYTES, FastFrame, FastMessage, writable
from ppmq.protocol.frames import Frame, Message
from ppmq.protocol.lenient import FREE_FORM_FIELDS

FEATURES = [f.encode_name for f in structs.fields(Message) if f.name not in FastMessage.__struct_fields__]


def fast(**fields):
    return json.decode(json.encode(fields), type=FastFrame)


def test_a_fast_frame_has_the_fields_of_a_frame():
    fields = {"id": 1, "topic": "t", "subscriber": "s", "acks": [2, "k"], "epoch": "e", "receipt": "r"}
    frame, full = fast(**fields, messages=[]), Frame(**fields, messages=[])
    assert {name: getattr(frame, name) for name in Frame.__struct_fields__} == structs.asdict(full)


def test_a_fast_message_reads_like_the_message_that_it_stands_for():
    [message] = fast(messages=[{"Key": "k", "Payload": "p", "Priority": 2}]).messages
    full = Message("k", "p", priority=2)
    assert {name: getattr(message, name) for name in Message.__struct_fields__} == structs.asdict(full)
    assert (writable([message]), json.encode(message)) == ([full], json.encode(full))


@pytest.mark.parametrize("name", FREE_FORM_FIELDS)
@pytest.mark.parametrize("value", ["x", 1, {}, []])
def test_a_frame_with_a_field_that_no_type_bounds_is_not_fast(name, value):
    with pytest.raises(ValidationError):
        fast(**{name: value})


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.parametrize("value", ["", "1s", 0, 1, True, None, {}])
def test_a_message_with_any_other_field_is_not_fast(name, value):
    with pytest.raises(ValidationError):
        fast(messages=[{"Payload": "plain"}, {name: value}])


@pytest.mark.parametrize("key", ["", "😀" * (FAST_KEY_BYTES // 4 + 1)])
def test_a_key_that_needs_a_look_is_not_fast(key):
    with pytest.raises(ValidationError):
        fast(messages=[{"Key": key}])


def test_a_fast_message_is_written_with_its_payload_even_if_it_came_without():
    assert (
        json.encode(fast(messages=[{"Key": "k"}, {}]).messages)
        == b'[{"Key":"k","Payload":""},{"Payload":""}]'
    )
