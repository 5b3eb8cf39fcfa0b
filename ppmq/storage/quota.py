"""Enforces MaxDiskBytes for a store that has no disk of ours, by counting the bytes of keys and values."""

from ppmq.storage.interface import Usage


class Quota:
    def __init__(self, max_bytes: int | None) -> None:
        self.bytes = 0
        self.free_bytes: int | None = None  # This is known only for a server that has a limit of its own.
        self.refusal: str | None = None  # While this is set, nothing fits.
        self.max_bytes = max_bytes
        self._refused_bytes = 0

    def no_space_reason(self, wanted_bytes: int) -> str | None:
        if self.refusal:
            return self.refusal
        self._refused_bytes = min(wanted_bytes, self.bytes)  # An empty store is not full.
        if self.max_bytes is not None and self.bytes + wanted_bytes > self.max_bytes:
            return f"the store holds {self.bytes:,} bytes, and MaxDiskBytes is {self.max_bytes:,}"
        if self.free_bytes is not None and wanted_bytes > self.free_bytes:
            return f"the store's server has only {self.free_bytes:,} bytes to spare within its memory limit"
        self._refused_bytes = 0
        return None

    def usage(self) -> Usage:
        full = self.no_space_reason(self._refused_bytes) is not None
        return Usage(self.bytes, self.max_bytes, self.free_bytes, full)
