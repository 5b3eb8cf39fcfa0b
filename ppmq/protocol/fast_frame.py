"""The usual frame, whose messages have only a short key, a text payload and a priority.

Its narrower types let msgspec check each message in Python's stead. A frame that they do not fit is decoded
again as a Frame. The engine takes both by the same path, and only skips the checks that were done here.

Each struct here reads like its full one, but has the other fields as constants. That makes it quick to build.
"""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct, defstruct, field, structs

from ppmq.protocol.frames import Frame, Message

FAST_KEY_BYTES = 1024

_Key = Annotated[str, Meta(min_length=1, max_length=FAST_KEY_BYTES // 4)]
# These are the fields of a frame that publishes, prepares or acks.
_FRAME_FIELDS = {"id", "topic", "receipt", "command", "producer", "sequence", "history", "idempotency_ttl"}
_FRAME_FIELDS |= {"identify", "transaction", "part", "group", "subscriber", "acks", "epoch", "results"}


class FastMessage(Struct, rename="pascal", omit_defaults=True, forbid_unknown_fields=True, gc=False):
    key: _Key | None = None
    # With a mere default, an empty payload would be left out when the message is encoded.
    payload: str = field(default_factory=str)
    priority: Annotated[int, Meta(ge=0, le=0xFFFF)] = 0


FastFrame: type[Frame] = defstruct(  # type: ignore[assignment]
    "FastFrame",
    [
        ("messages", list[FastMessage] | None, None),
        *((f.name, f.type, f.default) for f in structs.fields(Frame) if f.name in _FRAME_FIELDS),
    ],
    forbid_unknown_fields=True,
    gc=False,
)

for _fast, _full in ((FastMessage, Message), (FastFrame, Frame)):
    for _field in structs.fields(_full):
        if _field.name not in _fast.__struct_fields__:
            setattr(_fast, _field.name, _field.default)


def are_fast(messages: Sequence[object]) -> bool:
    """Say whether these messages of one frame are FastMessages. There must be at least one."""
    return type(messages[0]) is FastMessage


def writable(messages: list[Message]) -> list[Message]:
    """Return the messages with a Message for each FastMessage, so that any field can be set."""
    return [m if isinstance(m, Message) else Message(m.key, m.payload, priority=m.priority) for m in messages]
