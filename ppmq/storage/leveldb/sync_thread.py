"""Syncs a file on a second thread, so that the first can work while it waits for the disk."""

import os
from threading import Lock, Thread

from ppmq.storage.interface import DuringSync


class SyncThread:
    """It hands over by bare locks, since an executor takes about as long for that as a quick disk's sync."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._asked, self._begun, self._ended = _held_lock(), _held_lock(), _held_lock()
        self._fault: Exception | None = None
        self._is_closed = False
        self._thread = Thread(target=self._run, name="ppmq-sync", daemon=True)
        self._thread.start()

    def sync(self, during_sync: DuringSync) -> None:
        """Do as `os.fdatasync` does, and call `during_sync` meanwhile."""
        self._asked.release()
        self._begun.acquire()  # Otherwise the thread would wait for the GIL, and the disk stay idle.
        try:
            during_sync()
        finally:
            self._ended.acquire()
            fault, self._fault = self._fault, None
        if fault:
            raise fault

    def close(self) -> None:
        self._is_closed = True
        self._asked.release()
        self._thread.join()

    def _run(self) -> None:
        while self._asked.acquire() and not self._is_closed:
            self._begun.release()
            try:
                os.fdatasync(self._fd)
            except Exception as fault:
                self._fault = fault
            self._ended.release()


def _held_lock() -> Lock:
    lock = Lock()
    lock.acquire()
    return lock
