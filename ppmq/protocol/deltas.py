"""A delta is a Zstandard frame whose dictionary, as raw content, is the last payload at the same address."""

import binascii
from collections import OrderedDict
from typing import Generic, TypeVar

PAYLOAD_BYTES = 1 << 20  # A longer payload is neither a delta nor the base of one.
# The daemon's bases are the latest payloads up to this cost. A client that keeps as many has each.
REMEMBERED_BYTES = 4 << 20
_ENTRY_BYTES = 256

Where = tuple[str, str]  # This is a topic and a route key.
_Mark = TypeVar("_Mark")


class Bases(Generic[_Mark]):
    """The last payload of each address, with its owner's mark, as far as REMEMBERED_BYTES reaches."""

    def __init__(self) -> None:
        self._kept: OrderedDict[Where, tuple[_Mark, bytes]] = OrderedDict()
        self._size_bytes = 0

    def take(self, where: Where) -> tuple[_Mark, bytes] | None:
        if base := self._kept.pop(where, None):
            self._size_bytes -= _cost_bytes(where, base[1])
        return base

    def keep(self, where: Where, mark: _Mark, payload: bytes) -> None:
        """Remember a payload. The caller must `take` the address's earlier one first."""
        if len(payload) <= PAYLOAD_BYTES:
            self._kept[where] = (mark, payload)
            self._size_bytes += _cost_bytes(where, payload)
            while self._size_bytes > REMEMBERED_BYTES:
                self.take(next(iter(self._kept)))


def _cost_bytes(where: Where, payload: bytes) -> int:
    return _ENTRY_BYTES + len(where[0]) + len(where[1]) + len(payload)


def payload_bytes(payload: str | None, encoding: str | None) -> bytes:
    return binascii.a2b_base64(payload or "") if encoding else (payload or "").encode()


def difference(base: bytes, payload: bytes) -> bytes:
    import zstandard

    dictionary = zstandard.ZstdCompressionDict(base, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
    return zstandard.ZstdCompressor(dict_data=dictionary).compress(payload)


def restore(base: bytes, delta: bytes) -> bytes:
    import zstandard

    dictionary = zstandard.ZstdCompressionDict(base, dict_type=zstandard.DICT_TYPE_RAWCONTENT)
    return zstandard.ZstdDecompressor(dict_data=dictionary).decompress(delta)
