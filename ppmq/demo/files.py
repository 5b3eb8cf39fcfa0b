"""This lists a folder's files and hashes them. Paths are relative, and are bytes, as not all are UTF-8."""

import hashlib
import os
import stat
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

_CHUNK_BYTES = 1 << 20


@dataclass
class Listing:
    files: list[bytes] = field(default_factory=list)
    others: int = 0  # This counts symlinks, FIFOs, sockets and devices.
    closed_folders: int = 0


class Result(Struct):
    path: str
    type: str
    bytes: int = 0
    sha256: str | None = None  # This is None if the file could not be read.


def list_files(folder: Path, left_out: set[Path]) -> Listing:
    listing, root, waiting = Listing(), os.fsencode(folder), [b""]
    passed = set(map(os.fsencode, left_out))
    while waiting:
        inner = waiting.pop()
        try:
            with os.scandir(os.path.join(root, inner)) as entries:
                for entry in entries:
                    if entry.is_file(follow_symlinks=False):
                        listing.files.append(os.path.join(inner, entry.name))
                    elif not entry.is_dir(follow_symlinks=False):
                        listing.others += 1
                    elif entry.path not in passed:
                        waiting.append(os.path.join(inner, entry.name))
        except OSError:
            listing.closed_folders += 1
    return listing


def identity(path: bytes) -> str:
    """Return a key for the file, which is short and valid text whatever the file's name."""
    return hashlib.sha256(path).hexdigest()[:32]


def scan(folder: Path, path: bytes) -> Result:
    # Backslashes are doubled, so that no two names are shown alike.
    shown = path.replace(b"\\", b"\\\\").decode(errors="backslashreplace")
    result = Result(shown, os.path.splitext(shown)[1].lower())
    digest, size_bytes = hashlib.sha256(), 0
    try:
        # It may have become a link or a FIFO since it was listed, and it may never stop growing.
        descriptor = os.open(
            os.path.join(os.fsencode(folder), path), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        )
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                return result
            while chunk := os.read(descriptor, min(_CHUNK_BYTES, status.st_size - size_bytes)):
                digest.update(chunk)
                size_bytes += len(chunk)
        finally:
            os.close(descriptor)
    except OSError:
        return result
    result.bytes, result.sha256 = size_bytes, digest.hexdigest()
    return result
