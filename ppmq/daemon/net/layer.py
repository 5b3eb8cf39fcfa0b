"""Defines the layers between a network socket and the protocol that it carries, such as TLS or WebSocket.

A layer hands up all that it can at once, even while reading is paused, and counts what it has yet to hand
down in its write buffer. So it keeps no buffer that the byte budget does not know of, and the socket's
back-pressure is everyone's.
"""

import asyncio
from typing import Any, Protocol, cast

from ppmq.daemon.net.connection_info import ConnectionInfo

Data = bytes | memoryview


class Receiver(Protocol):
    """A receiver is an asyncio protocol that is fed by `data_received`.

    Its buffer only says how much to read.
    """

    def connection_made(self, transport: asyncio.BaseTransport) -> None: ...

    def get_buffer(self, sizehint: int) -> memoryview: ...

    def data_received(self, data: Data) -> None:
        """Take input.

        It is valid only during the call, and may lie in the very buffer that `get_buffer` gave.
        """

    def eof_received(self) -> bool:
        """Note that no more input will come. The receiver may still write, and must close the transport."""

    def connection_lost(self, exc: Exception | None) -> None: ...

    def pause_writing(self) -> None: ...

    def resume_writing(self) -> None: ...


class Layer(asyncio.Transport):
    """A layer is a transport to what is above it, and a Receiver to what is below.

    This one changes nothing.
    """

    below: asyncio.Transport

    def __init__(self, above: Receiver) -> None:
        self.above = above

    @property
    def info(self) -> ConnectionInfo:
        return cast(Layer, self.below).info

    # The layer below calls these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.below = cast(asyncio.Transport, transport)
        self.above.connection_made(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self.above.get_buffer(sizehint)

    def data_received(self, data: Data) -> None:
        self.above.data_received(data)

    def eof_received(self) -> bool:
        return self.above.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self.above.connection_lost(exc)

    def pause_writing(self) -> None:
        self.above.pause_writing()

    def resume_writing(self) -> None:
        self.above.resume_writing()

    # The layer above calls these.

    def write(self, data: Data | bytearray) -> None:
        self.below.write(data)

    def close(self) -> None:
        self.below.close()

    def abort(self) -> None:
        self.below.abort()

    def is_closing(self) -> bool:
        return self.below.is_closing()

    def pause_reading(self) -> None:
        self.below.pause_reading()

    def resume_reading(self) -> None:
        self.below.resume_reading()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self.below.set_write_buffer_limits(high, low)

    def get_write_buffer_size(self) -> int:
        return self.below.get_write_buffer_size()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self.below.get_extra_info(name, default)
