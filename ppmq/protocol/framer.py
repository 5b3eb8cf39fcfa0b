"""Bytes in, typed frames out.

A small frame on a line of its own, spelled as in docs/reference/protocol.md, goes straight to the typed
decoder. Any other is first delimited and measured by the scanner, so that nothing past a limit is ever
decoded.
"""

import re
from codecs import BOM_UTF8
from contextlib import suppress

import msgspec

from ppmq.protocol.errors import Code, Refused
from ppmq.protocol.fast_frame import FastFrame
from ppmq.protocol.frames import Frame, FrameId
from ppmq.protocol.lenient import FREE_FORM_FIELDS, decode_frame, repair_text
from ppmq.protocol.limits import ASSURED_ACKS, KIB, Limits
from ppmq.protocol.scanner import Scanner

_UNMEASURED_BYTES = 256 * KIB  # Decoding this much cannot take more than a few MiB.
_LONE_BYTES = 8 * KIB
_TYPED_NESTING = 4  # The levels are the frame, its messages, a message and its tags.
_VALUES_PER_MESSAGE = 12
_SPARE_VALUES = ASSURED_ACKS  # These leave room for acks, tags and options under a low FrameMessages.
_ALWAYS_PROBED_BYTES = KIB
_ID_BYTES = KIB  # The id of an unreadable frame is sought this far from its ends.

_NEWLINE = ord("\n")  # A number is found faster than a bytes object.
_BETWEEN_FRAMES = re.compile(rb"(?:[ \t\r\n]++|null|" + BOM_UTF8 + rb")*+")
_ID = rb'\s*"(?i:id)"\s*:\s*(-?\d+|"(?:[^"\\]|\\.)*")\s*'
_LEADING_ID = re.compile(rb"\{" + _ID + rb"[,}]")
_TRAILING_ID = re.compile(rb"," + _ID + rb"\}\Z")


class _Ids(msgspec.Struct, rename={"title": "Id", "upper": "ID", "swapped": "iD"}):
    """Decoding this checks a frame's syntax and finds its id, and builds nothing else."""

    id: msgspec.Raw = msgspec.Raw()
    title: msgspec.Raw = msgspec.Raw()
    upper: msgspec.Raw = msgspec.Raw()
    swapped: msgspec.Raw = msgspec.Raw()


_decode_fast = msgspec.json.Decoder(FastFrame).decode
_decode_typed = msgspec.json.Decoder(Frame).decode
_decode_ids = msgspec.json.Decoder(_Ids).decode
_decode_id = msgspec.json.Decoder(FrameId).decode
_check_syntax = msgspec.json.Decoder(msgspec.Raw).decode


class BadFrame(Refused):
    """A frame that could not be read. After a fatal one the stream makes no sense, and must be closed."""

    def __init__(self, code: str, message: str, id: FrameId | None = None, fatal: bool = False) -> None:
        super().__init__(code, message)
        self.id = id
        self.fatal = fatal


class Framer:
    """Reads one connection's frames, in time linear in the input however that is split."""

    def __init__(self, limits: Limits) -> None:
        self.limit_bytes = limits.frame_bytes
        self.frame_bytes = 0  # This is the size of the frame that was pulled last.
        self._limits = limits
        # A list's item takes two bytes or more, so a line this short is within every limit on counts.
        self._line_bytes = min(2 * limits.frame_messages, _UNMEASURED_BYTES)
        if limits.nesting < _TYPED_NESTING:
            self._line_bytes = 0
        self._lone_bytes = min(self._line_bytes, _LONE_BYTES, limits.frame_bytes)
        self._buffer = bytearray()
        self._scanner: Scanner | None = None
        # These lengths of prefixes of the buffer make sure that no work is repeated.
        self._searched_bytes = 0  # This prefix has no newline.
        self._declined_bytes = 0  # This prefix is a line that the typed decoder could not take.
        self._probed_bytes = 0  # This prefix can begin a JSON value.

    @property
    def buffered_bytes(self) -> int:
        return len(self._buffer)

    def feed(self, data: bytes | memoryview) -> int:
        """Add bytes to the buffer, and return how many it holds."""
        self._buffer += data
        return len(self._buffer)

    def holds(self, pattern: re.Pattern[bytes]) -> bool:
        """Say whether the pattern occurs in what is not yet pulled."""
        return pattern.search(self._buffer) is not None

    def leading_id(self) -> FrameId | None:
        """Return the id of the next frame, if that begins with one. The rest need not have arrived."""
        found = _LEADING_ID.match(self._buffer[: min(self.limit_bytes, _ID_BYTES)])
        return _as_id(found[1]) if found else None

    def decode_single(self, data: bytes) -> Frame | None:
        """Return the frame if these bytes are just one small, clean one. Otherwise they must be fed.

        The buffer must be empty.
        """
        self.frame_bytes = end = len(data) - 1
        return _typed(data) if 0 < end <= self._lone_bytes and data.find(_NEWLINE) == end else None

    def pull(self) -> Frame | None:
        """Return the next frame, or None until more is fed. After a BadFrame, pull again unless fatal."""
        buffer = self._buffer
        if not buffer:
            return None
        if not self._declined_bytes:
            end = buffer.find(b"\n", self._searched_bytes)
            if end < 0:
                self._searched_bytes = len(buffer)
            elif end <= self._line_bytes and end <= self.limit_bytes and (frame := _typed(buffer[:end])):
                del buffer[: end + 1]
                self.frame_bytes = end
                self._searched_bytes = self._probed_bytes = 0
                self._scanner = None
                return frame
            else:
                self._declined_bytes = end + 1
                self._probed_bytes = 0
        return self._pull_scanned()

    def _pull_scanned(self) -> Frame | None:
        if self._scanner is None:
            if not self._reach_frame():
                return None
            self._scanner = Scanner()
        scanner = self._scanner
        end = scanner.find_end(self._buffer, self.limit_bytes)
        if end is None:
            self._check_unfinished()
            return None
        try:
            frame = self._decode(self._buffer[:end], scanner)
        except BadFrame as error:
            if error.fatal:
                self._scanner = None
            else:
                self._discard(end)
            raise
        self.frame_bytes = end
        self._discard(end)
        return frame

    def _reach_frame(self) -> bool:
        """Skip to a frame's first bracket, and say whether it has arrived."""
        self._discard(0)
        if self._buffer.startswith((b"{", b"[")):
            return True
        start = self._buffer[:4]
        if b"null".startswith(start) or BOM_UTF8.startswith(start):
            return False
        raise BadFrame(Code.INVALID, "broken JSON: a frame is an object, and starts with {", fatal=True)

    def _discard(self, size: int) -> None:
        """Drop a frame with the blanks after it, so that an idle connection holds nothing."""
        blanks = _BETWEEN_FRAMES.match(self._buffer, size)
        assert blanks is not None
        size = blanks.end()
        del self._buffer[:size]
        self._searched_bytes = max(self._searched_bytes - size, 0)
        self._declined_bytes = max(self._declined_bytes - size, 0)
        self._probed_bytes = 0
        self._scanner = None

    def _check_unfinished(self) -> None:
        """Refuse now what could never become a frame, rather than wait for brackets that will not close."""
        size = len(self._buffer)
        if size <= _ALWAYS_PROBED_BYTES or size >= 2 * self._probed_bytes or size > self.limit_bytes:
            _check_beginning(self._buffer[: self.limit_bytes])
            self._probed_bytes = size
        if size > self.limit_bytes:
            setting = "FrameBytes" if self.limit_bytes == self._limits.frame_bytes else "FrameBytesBeforeAuth"
            cause = f"the frame is longer than {self.limit_bytes} bytes (Limits.{setting})"
            raise BadFrame(Code.TOO_LARGE, cause, self.leading_id(), fatal=True)

    def _decode(self, data: bytearray, measured: Scanner) -> Frame:
        limits = self._limits
        if measured.nesting > limits.nesting:
            cause = f"the frame is nested more than {limits.nesting} deep (Limits.Nesting)"
            raise BadFrame(Code.TOO_LARGE, cause, _read_id(data))
        if (
            measured.containers > 2 * limits.frame_messages + _SPARE_VALUES
            or measured.commas > _VALUES_PER_MESSAGE * limits.frame_messages + _SPARE_VALUES
        ):
            cause = f"the frame has more values than {limits.frame_messages} messages need"
            raise BadFrame(Code.TOO_LARGE, f"{cause} (Limits.FrameMessages); split it", _read_id(data))
        frame = _typed(data) or _lenient(data)
        if measured.commas >= limits.frame_messages:
            for name, value in msgspec.structs.asdict(frame).items():
                most = max(limits.frame_messages, ASSURED_ACKS if name == "acks" else 0)
                if isinstance(value, list) and len(value) > most:
                    cause = f"{name} has {len(value)} entries; a frame may have {most}"
                    raise BadFrame(Code.TOO_LARGE, f"{cause} (Limits.FrameMessages)", frame.id)
        return frame


def _typed(data: bytes | bytearray) -> Frame | None:
    try:
        try:
            return _decode_fast(data)
        except msgspec.ValidationError:
            frame = _decode_typed(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    for name in FREE_FORM_FIELDS:
        if getattr(frame, name) is not None:
            return None
    return frame


def _lenient(data: bytearray) -> Frame:
    try:
        return decode_frame(repair_text(data))
    except msgspec.ValidationError as error:
        raise BadFrame(Code.INVALID, _field_and_cause(error), _read_id(data)) from None
    except msgspec.DecodeError as error:
        raise _broken(error) from None
    except RecursionError:
        raise BadFrame(Code.TOO_LARGE, "the frame is nested too deep to decode", _read_id(data)) from None


def _field_and_cause(error: msgspec.ValidationError) -> str:
    """msgspec names types and paths, and never a value."""
    cause, _, path = str(error).replace("`", "").partition(" - at $.")
    cause = cause.replace(" | null", "").replace(" | ", " or ")
    return f"{path or 'the frame'}: {cause[0].lower()}{cause[1:]}"


def _broken(error: msgspec.DecodeError) -> BadFrame:
    cause = str(error).removeprefix("JSON is malformed: ")
    return BadFrame(Code.INVALID, f"broken JSON: {cause}", fatal=True)


def _check_beginning(data: bytearray) -> None:
    # msgspec calls half a number or half a surrogate pair malformed, so those are taken out.
    try:
        _check_syntax(data.replace(b"\\u", b"\\n").rstrip(b"0123456789+-.eE"))
    except msgspec.DecodeError as error:
        if "truncated" not in str(error):
            raise _broken(error) from None
    except RecursionError:
        pass  # The frame is refused for its nesting once it has ended.


def _read_id(data: bytearray) -> FrameId | None:
    """Return the id of a frame that is being refused. If its JSON is broken too, raise that instead."""
    try:
        text = repair_text(data)
        _check_syntax(text)
        ids = map(_as_id, msgspec.structs.astuple(_decode_ids(text)))
        return next((id for id in ids if id is not None), None)
    except msgspec.ValidationError:
        return None
    except msgspec.DecodeError as error:
        raise _broken(error) from None
    except RecursionError:
        found = _LEADING_ID.match(data[:_ID_BYTES]) or _TRAILING_ID.search(data[-_ID_BYTES:])
        return _as_id(found[1]) if found else None


def _as_id(json: bytes | msgspec.Raw) -> FrameId | None:
    with suppress(msgspec.DecodeError, UnicodeDecodeError):
        id: FrameId = _decode_id(json)
        return id
    return None
