"""A query's checkpoint on a local disk, which Spark writes but never syncs."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

# A file in offsets/ begins with the format's version, and a line with the batch's time and settings.
_HEADER_LINES = 2
_FILE_SCHEME = re.compile(r"file:(//[^/]*)?")


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def query_id(self) -> str:
        return str(json.loads((self.folder / "metadata").read_bytes())["id"])

    def last_batch(self, log: str) -> int | None:
        """Return the newest entry of `offsets` (planned batches) or `commits` (finished ones)."""
        return max((int(path.name) for path in self.folder.glob(f"{log}/[0-9]*")), default=None)

    def source_ends(self, batch: int) -> list[str]:
        """Return where the batch ends in each of its sources."""
        return (self.folder / "offsets" / str(batch)).read_text().splitlines()[_HEADER_LINES:]

    def watermark_us(self, batch: int) -> int:
        """Return the watermark that a finished batch left, which is 0 until a row has set it."""
        fields = (self.folder / "commits" / str(batch)).read_text().splitlines()[1]
        return int(json.loads(fields)["nextBatchWatermarkMs"]) * 1000

    def digest(self, batch: int) -> str:
        """Return a hash that tells a replay of a batch from other rows under the same number."""
        return hashlib.sha256("\n".join(self.source_ends(batch)).encode()).hexdigest()[:32]

    def sync(self) -> None:
        """Make the checkpoint survive a power cut.

        Every batch calls this, so what is older than the batch before the last is on disk already.
        """
        previous = self.folder / "offsets" / str((self.last_batch("offsets") or 0) - 1)
        if previous.exists():
            sync_tree(self.folder, previous.stat().st_mtime_ns)
        else:
            sync_tree(self.folder)
            sync_path(self.folder.parent)

    def discard_torn_entries(self) -> None:
        """Remove files that a power cut left empty. They were never synced, so nothing rests on them."""
        metadata = self.folder / "metadata"
        if metadata.exists() and metadata.stat().st_size == 0 and self.last_batch("commits") is None:
            (self.folder / "offsets/0").unlink(missing_ok=True)  # Spark refuses offsets without metadata.
        for pattern in ("metadata", "offsets/[0-9]*", "commits/[0-9]*"):
            for path in self.folder.glob(pattern):
                if path.stat().st_size == 0:
                    path.unlink()


def local_location(folder: Path) -> str:
    """Name a folder as local, since Spark looks for a bare path on Hadoop's default file system."""
    return f"file:{folder.absolute()}"


def local_checkpoint(location: str | None) -> Checkpoint | None:
    """Return the checkpoint that a `checkpointLocation` names, or None if it is not on a local disk."""
    if location is None:
        return None
    if scheme := _FILE_SCHEME.match(location):  # Hadoop takes %, ? and # literally, so this is no URL.
        return Checkpoint(Path(location[scheme.end() :]))
    return None if urlsplit(location).scheme else Checkpoint(Path(location))


def sync_location(location: str | None) -> None:
    """Sync a query's checkpoint. If we cannot tell where it is, only syncing every disk is sure to."""
    checkpoint = local_checkpoint(location)
    if checkpoint and checkpoint.folder.is_dir():
        checkpoint.sync()
    elif checkpoint or location is None:
        os.sync()


def sync_tree(root: Path, since_ns: int = 0) -> None:
    for folder, _, files in os.walk(root):
        for name in (*files, "."):
            path = os.path.join(folder, name)
            with suppress(FileNotFoundError):  # Spark prunes old entries meanwhile.
                if os.stat(path).st_mtime_ns >= since_ns:
                    sync_path(path)


def replace_durably(path: Path, content: bytes) -> None:
    """After a kill or a power cut, the file has all of its old content or all of the new."""
    draft = path.with_name(f"{path.name}.new")
    draft.write_bytes(content)
    sync_path(draft)
    draft.replace(path)
    sync_path(path.parent)


def sync_path(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
