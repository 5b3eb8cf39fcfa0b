"""Payloads as differences from the one before at their address, for the watchers that ask."""

from msgspec import json

from ppmq.protocol import deltas

_SMALLEST_BYTES = 64
_DIFFERENCES_A_TURN = 2000  # The rest of a burst goes whole, so that the daemon is not held up.


class Deltas:
    def __init__(self) -> None:
        self.serial = 0  # The next message gets this serial.
        self._bases: deltas.Bases[tuple[int, int]] = deltas.Bases()  # Each has a serial and an offset.
        self._left = 0

    def begin_turn(self) -> None:
        self._left = _DIFFERENCES_A_TURN

    def forget(self) -> None:
        self._bases = deltas.Bases()

    def follow(self, topic: str, line: bytes) -> tuple[int, bytes] | None:
        """Remember a message. If it is shorter as a delta, return its base's serial and that delta."""
        message = json.decode(line)
        where = (topic, message.get("RouteKey") or "")
        payload = deltas.payload_bytes(message.pop("Payload"), message.get("Encoding"))
        found = self._bases.take(where)
        self._bases.keep(where, (self.serial, message["Offset"]), payload)
        self.serial += 1
        if not (found and self._left and _SMALLEST_BYTES <= len(payload) <= deltas.PAYLOAD_BYTES):
            return None
        self._left -= 1
        (serial, offset), base = found
        shorter = json.encode(message | {"Delta": deltas.difference(base, payload), "Base": offset})
        return (serial, shorter) if len(shorter) < len(line) else None
