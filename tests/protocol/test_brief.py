"""What decoding a frame as a Brief proves."""

import pytest
from msgspec import ValidationError, json, structs

from ppmq.protocol.brief import PLAIN_KEY_BYTES, Brief, in_full
from ppmq.protocol.frames import Frame, Message

FEATURES = [field.encode_name for field in structs.fields(Message) if field.name not in ("key", "payload")]


def brief(**fields):
    return json.decode(json.encode(fields), type=Brief)


def test_a_brief_in_full_is_the_frame_with_the_same_fields():
    fields = {"id": 1, "topic": "t", "subscriber": "s", "acks": [2, "k"], "epoch": "e", "receipt": "r"}
    assert {*fields, "messages"} == set(Brief.__struct_fields__)
    assert in_full(brief(**fields, messages=[])) == Frame(**fields, messages=[])


@pytest.mark.parametrize("name", FEATURES)
@pytest.mark.parametrize("value", ["", "1s", 0, 1, True, None, {}])
def test_a_message_with_any_other_field_is_not_plain(name, value):
    with pytest.raises(ValidationError):
        brief(messages=[{"Payload": "plain"}, {name: value}])


@pytest.mark.parametrize("key", ["", "😀" * (PLAIN_KEY_BYTES // 4 + 1)])
def test_a_key_that_needs_a_look_is_not_plain(key):
    with pytest.raises(ValidationError):
        brief(messages=[{"Key": key}])


def test_a_plain_message_is_written_with_its_payload_even_if_it_came_without():
    assert (
        json.encode(brief(messages=[{"Key": "k"}, {}]).messages)
        == b'[{"Key":"k","Payload":""},{"Payload":""}]'
    )
