"""Reads and unpacks the body of a request, within Limits.FrameBytes, FrameTime and BufferedBytes."""

import asyncio
import zlib
from collections.abc import Iterator
from functools import partial

from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from ppmq.daemon import memory
from ppmq.daemon.listening_clock import client_timeout
from ppmq.daemon.logs import log
from ppmq.daemon.net.buffer_budget import BufferBudget
from ppmq.http.connection import HttpConnection
from ppmq.protocol.errors import Code, Refused, quoted
from ppmq.protocol.limits import KIB, MIB, Limits

_GZIP = 16 + zlib.MAX_WBITS
_PIECE_BYTES = 256 * KIB  # The budget is asked again each time that this much has been unpacked.
_MEMBER_BYTES = 4 * KIB  # zlib copies its input at the end of each gzip member, so it is given little.


class Body:
    """What it has read counts against the budget until `close`."""

    def __init__(self, request: web.Request, budget: BufferBudget, limits: Limits) -> None:
        self._request, self._budget, self._limits = request, budget, limits
        self._connection = HttpConnection.of(request)
        self._room = asyncio.Event()
        self._sent_bytes = 0
        self._left_s = limits.frame_time_ns / 1e9  # Only the time in which we wait for the client counts.
        self._awaits_client = False

    async def read(self) -> bytearray:
        """Return the unpacked body. This raises Refused, or an HTTP error."""
        request = self._request
        encoding = request.headers.get(hdrs.CONTENT_ENCODING, "").strip().lower()
        if encoding not in ("", "identity", "gzip", "x-gzip"):
            raise web.HTTPUnsupportedMediaType(
                text=f"Content-Encoding is {quoted(encoding)}; only gzip is taken\n",
                headers={hdrs.ACCEPT_ENCODING: "gzip"},
            )
        self._check_size(request.content_length or 0)
        limit_s = self._limits.frame_time_ns / 1e9
        # The reader gets its turn first, in case the last of the body came with the end.
        self._connection.on_ended = partial(asyncio.get_running_loop().call_soon, self._stop_waiting)
        body, is_whole = bytearray(), False
        try:
            await self._read(body, _Gunzip() if "gzip" in encoding else None)
            is_whole = True
            return body
        except TimeoutError:
            raise web.HTTPRequestTimeout(
                text=f"the body did not arrive within {limit_s:g}s (Limits.FrameTime)\n"
            ) from None
        except zlib.error as error:
            raise Refused(Code.INVALID, f"the body is no whole gzip stream: {error}") from None
        except (HttpProcessingError, web.RequestPayloadError):
            raise Refused(Code.INVALID, "the body's chunks are malformed") from None
        except EOFError:
            raise Refused(Code.INVALID, "the connection ended in the middle of the body") from None
        except MemoryError:
            raise memory.no_memory_for(self._sent_bytes) from None
        finally:
            if not is_whole:
                body.clear()  # aiohttp keeps errors in cycles, and their tracebacks would keep the body.
            self._connection.on_ended = None
            self._connection.want_body(False)

    def close(self) -> None:
        self._budget.forget(self)

    # The budget calls these.

    def wake(self) -> None:
        self._room.set()

    def progress(self) -> int | None:
        return self._sent_bytes if self._awaits_client else None

    def holds_messages(self) -> bool:
        return False

    def evict(self) -> None:
        log.warning("closing a POST that stalls while others wait for its share of BufferedBytes")
        self._connection.abort()

    async def _read(self, body: bytearray, gunzip: "_Gunzip | None") -> None:
        while data := await self._next_data():
            self._sent_bytes += len(data)
            self._check_size(self._sent_bytes)
            for piece in gunzip.unpack(data) if gunzip else (data,):
                self._check_size(len(body) + len(piece))
                body += piece
                if len(body) >= MIB and (refusal := memory.refusal_of(len(body), self._budget.is_tight())):
                    raise refusal
                self._budget.hold_input(self, len(body))
                while not self._budget.may_read(self, acks=False):
                    self._connection.want_body(False)
                    self._room.clear()
                    await self._room.wait()
        if gunzip:
            gunzip.finish()

    async def _next_data(self) -> bytes:
        self._connection.large_reads = self._budget.has_shared_input()
        self._connection.want_body(True)
        self._awaits_client = True
        if not (data := self._request.content.read_nowait()) and not self._request.content.at_eof():
            if self._connection.has_ended:
                raise EOFError
            clock = self._connection.info.slot.clock
            began_s = clock.now_s()
            async with client_timeout(clock, max(0, self._left_s)):
                data = await self._request.content.readany()
            self._left_s -= clock.now_s() - began_s
        self._awaits_client = False
        return data

    def _stop_waiting(self) -> None:
        if self._awaits_client and not self._request.content.is_eof():
            self._request.content.set_exception(EOFError())

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > (limit_bytes := self._limits.frame_bytes):
            raise Refused(
                Code.TOO_LARGE, f"the body is longer than {limit_bytes} bytes (Limits.FrameBytes); split it"
            )


class _Gunzip:
    """Unpacks a gzip stream, which may have several members, in pieces of a bounded size."""

    def __init__(self) -> None:
        self._member = zlib.decompressobj(_GZIP)

    def unpack(self, data: bytes) -> Iterator[bytes]:
        for at in range(0, len(data), _MEMBER_BYTES):
            rest, piece = data[at : at + _MEMBER_BYTES], b""
            while rest or (len(piece) == _PIECE_BYTES and not self._member.eof):
                if self._member.eof:
                    self._member = zlib.decompressobj(_GZIP)
                yield (piece := self._member.decompress(rest, _PIECE_BYTES))
                rest = self._member.unused_data if self._member.eof else self._member.unconsumed_tail

    def finish(self) -> None:
        if not self._member.eof:
            raise zlib.error("it ends early")
