"""The usual frame, whose messages have only a short key, a text payload and a priority.

Its narrower types let msgspec check each message in Python's stead. A frame that they do not fit is decoded
again as a Frame. The engine takes both by the same path, and only skips the checks that were done here.
"""

from typing import Annotated

from msgspec import Meta, defstruct, field, structs

from ppmq.protocol.frames import Frame, Message

FAST_FIELDS = "key", "payload", "priority"
FAST_KEY_BYTES = 1024

_Key = Annotated[str, Meta(min_length=1, max_length=FAST_KEY_BYTES // 4)]
_Absent = Annotated[str, Meta(min_length=1, max_length=0)]  # No value fits this type.

FastMessage = defstruct(
    "FastMessage",
    [
        ("key", _Key | None, None),
        # With a mere default, an empty payload would be left out when the message is encoded.
        ("payload", str, field(default_factory=str)),
        ("priority", Annotated[int, Meta(ge=0, le=0xFFFF)], 0),
        *((f.name, _Absent, f.default) for f in structs.fields(Message) if f.name not in FAST_FIELDS),
    ],
    bases=(Message,),
)

FastFrame: type[Frame] = defstruct(  # type: ignore[assignment]
    "FastFrame",
    [
        ("messages", list[FastMessage] | None, None),  # type: ignore[valid-type]
        # Types cannot bound these two, so a frame that has one is left to the decoders that can.
        ("info", _Absent, None),
        ("options", _Absent, None),
    ],
    bases=(Frame,),
)
