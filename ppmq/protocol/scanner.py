"""Finds where a JSON object ends, and measures it, without decoding it."""

import re
from itertools import accumulate, islice

_FIRST_WINDOW_BYTES = 256  # Windows double, so a small frame does not pay for all that follows it.
_LAST_WINDOW_BYTES = 32 * 1024
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"{}[],'))
_DEPTH_STEPS = bytes.maketrans(b"{[}]", b"\x01\x01\xff\xff")
_TO_NEXT_BRACKET = re.compile(rb'(?:[^"{}\[\]]++|"[^"]*+")*+.')


class Scanner:
    """Follows one object or array as its bytes arrive. Each window takes a few bytes methods and no loop."""

    __slots__ = ("_depth", "_in_string", "_position", "commas", "containers", "nesting")

    def __init__(self) -> None:
        self._position = 0
        self._depth = 0
        self._in_string = False
        self.nesting = 0
        self.containers = 0
        self.commas = 0

    def find_end(self, buffer: bytearray, limit_bytes: int) -> int | None:
        """Return the size of the value that begins the buffer, or None if it has not ended in the limit."""
        stop = min(len(buffer), limit_bytes)
        while self._position < stop:
            size = min(max(self._position, _FIRST_WINDOW_BYTES), _LAST_WINDOW_BYTES)
            window = _without_escapes(buffer[self._position : min(self._position + size, stop)])
            if not window:
                break
            opening = b'"' if self._in_string else b""
            text = opening + window
            structure, in_string = _outside_strings(text)
            steps = memoryview(structure.translate(_DEPTH_STEPS, b",")).cast("b")
            depths = list(accumulate(steps, initial=self._depth))[1:]
            if 0 in depths:
                last = depths.index(0)
                end = next(islice(_TO_NEXT_BRACKET.finditer(text), last, None)).end()
                self._measure(_outside_strings(text[:end])[0], depths[:last])
                return self._position + end - len(opening)
            self._measure(structure, depths)
            self._position += len(window)
            self._in_string = in_string
        return None

    def _measure(self, structure: bytes, depths: list[int]) -> None:
        self.commas += structure.count(b",")
        self.containers += structure.count(b"{") + structure.count(b"[")
        if depths:
            self._depth = depths[-1]
            self.nesting = max(self.nesting, max(depths))


def _without_escapes(window: bytearray) -> bytearray:
    """Blank out escaped quotes and backslashes. Half an escape at the end is left for the next window."""
    if b"\\" not in window:
        return window
    return window.replace(b"\\\\", b"__").replace(b'\\"', b"__").removesuffix(b"\\")


def _outside_strings(text: bytes) -> tuple[bytes, bool]:
    """Return the brackets and commas that are not in strings, and whether the text ends inside a string."""
    pieces = text.translate(None, _NOT_STRUCTURE).replace(b'""', b"").split(b'"')
    return b"".join(pieces[::2]), len(pieces) % 2 == 0
