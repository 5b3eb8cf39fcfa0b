"""The usual frame, which only publishes plain messages or acks. Decoding one as such proves that it is one.

So msgspec looks at each message in Python's stead. What it turns down is decoded again, as a whole Frame.
"""

from typing import Annotated, ClassVar

from msgspec import Meta, Struct, defstruct, field, structs

from ppmq.protocol.frames import Ack, Frame, FrameId, Message

PLAIN_KEY_BYTES = 1024

_Key = Annotated[str, Meta(min_length=1, max_length=PLAIN_KEY_BYTES // 4)]
_Nothing = Annotated[str, Meta(min_length=1, max_length=0)]  # no value is one

# A Message that was published with no more than a text payload and a short key.
PlainMessage = defstruct(
    "PlainMessage",
    [
        ("key", _Key | None, None),
        ("payload", str, field(default_factory=str)),  # a mere default would be left out when it is stored
        *((f.name, _Nothing, f.default) for f in structs.fields(Message) if f.name not in ("key", "payload")),
    ],
    bases=(Message,),
)


class Brief(Struct, forbid_unknown_fields=True, gc=False):
    """The first fields of a Frame, in its order."""

    id: FrameId | None = None
    topic: str | None = None
    messages: list[PlainMessage] | None = None  # type: ignore[valid-type]
    subscriber: str | None = None
    acks: list[Ack] | None = None
    epoch: str | None = None
    receipt: str | None = None
    command: ClassVar[None] = None


AnyFrame = Brief | Frame


def in_full(frame: AnyFrame) -> Frame:
    return Frame(*structs.astuple(frame)) if isinstance(frame, Brief) else frame
