"""Makes the commits to a Delta table on a local disk survive a power cut, since deltalake syncs nothing."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow.parquet

from ppmq.spark.checkpoint import Checkpoint, replace_durably, sync_path


class LocalLog:
    """While it writes, a file in the checkpoint names the first version that may not be on disk yet."""

    def __init__(self, table: Path, checkpoint: Checkpoint) -> None:
        self._table = table
        self._log = table / "_delta_log"
        self._marker = checkpoint.folder / "delta.unsynced"

    @contextmanager
    def writing(self, version: int) -> Iterator[None]:
        replace_durably(self._marker, str(version).encode())
        try:
            yield
        finally:
            self._sync(self._unsynced())

    def recover(self) -> None:
        """Undo a commit that a power cut tore. Nothing rests on it, so its batch is written again."""
        if not self._marker.exists():
            return
        entries = self._unsynced()
        whole = list(takewhile(_is_readable, entries))
        # Only the newest commit's files must all be there. Another writer may have vacuumed an older one's.
        while whole and not self._has_its_files(whole[-1]):
            whole.pop()
        for entry in reversed(entries):
            summary = entry.with_suffix(".checkpoint.parquet")
            if summary.exists() and (entry not in whole or not self._has_whole_summary(summary)):
                (self._log / "_last_checkpoint").unlink(missing_ok=True)  # It is only a hint.
                summary.unlink()
            if entry not in whole:
                entry.unlink()
        self._sync(whole)

    def _unsynced(self) -> list[Path]:
        entries = (self._log / f"{version:020}.json" for version in count(int(self._marker.read_bytes())))
        return list(takewhile(Path.exists, entries))

    def _added(self, entry: Path) -> dict[Path, int]:
        """Return the files that a commit adds, with their sizes."""
        added = (action["add"] for action in _actions(entry) if "add" in action)
        # Another writer may name a file elsewhere by its URL or its absolute path.
        inside = (file for file in added if not re.match(r"/|\w+:", file["path"]))
        return {self._table / unquote(file["path"]): file["size"] for file in inside}

    def _has_its_files(self, entry: Path) -> bool:
        return all(file.exists() and file.stat().st_size == size for file, size in self._added(entry).items())

    def _has_whole_summary(self, summary: Path) -> bool:
        try:
            pyarrow.parquet.read_metadata(summary)
            json.loads((self._log / "_last_checkpoint").read_bytes())
        except (ValueError, FileNotFoundError):
            return False
        return True

    def _sync(self, entries: list[Path]) -> None:
        files = [file for entry in entries for file in self._added(entry)]
        folders = {self._table / folder for file in files for folder in file.relative_to(self._table).parents}
        summaries = (entry.with_suffix(".checkpoint.parquet") for entry in entries)
        log = (*entries, *summaries, self._log / "_last_checkpoint", self._log)
        for path in (*files, *folders, *log, self._table, self._table.parent):
            with suppress(FileNotFoundError):  # Few versions have a summary.
                sync_path(path)
        self._marker.unlink()


def _actions(entry: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in entry.read_bytes().splitlines() if line]


def _is_readable(entry: Path) -> bool:
    try:
        return bool(_actions(entry))
    except ValueError:
        return False
