"""Counts the commits that a remote store has confirmed, outside that store, so that a rollback shows."""

import os
from hashlib import sha256
from pathlib import Path


class CommitCountFile:
    """Keeps the count in DataPath. It needs no sync, since an old count only makes the check less strict."""

    def __init__(self, data_path: Path | None, store_name: str) -> None:
        self.commits = 0
        self._fd: int | None = None
        if data_path:
            data_path.mkdir(0o700, parents=True, exist_ok=True)
            path = data_path / f"ppmq-confirmed-{sha256(store_name.encode()).hexdigest()[:16]}"
            self._fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            self.commits = int.from_bytes(os.read(self._fd, 8))

    def note(self, commits: int) -> None:
        self.commits = commits
        if self._fd is not None:
            os.pwrite(self._fd, commits.to_bytes(8), 0)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
