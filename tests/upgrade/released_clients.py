"""This kind of work runs program.py on the release's Python client, and checks what it noted."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import ClassVar

from tests.load.work import QueueWork
from tests.upgrade.release import released_python

_PUBLISHERS = ("single", "many", "outbox")
_READERS = ("worker", "watcher", "cursor")


class ReleasedClients(QueueWork):
    TOPIC: ClassVar = {"Name": "released", "Dedupe": True, "Priorities": 3, "History": {"Size": 100_000}}

    def set_up(self):
        self._scratch = TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        for name in (*_PUBLISHERS, *_READERS):
            (self._folder / name).touch()
        command = [*released_python(), Path(__file__).with_name("program.py"), self.target.address]
        self._processes = [
            subprocess.Popen([*command, part], cwd=self._folder) for part in ("worker", "clients")
        ]

    def publishers(self):
        return [self._finish]

    def readers(self):
        return [self._follow]

    def is_drained(self):
        top = self.counts()["enqueued"]
        return super().is_drained() and all(len(self._noted(name)) >= top for name in ("watcher", "cursor"))

    def check(self):
        log = self._noted("cursor")
        for name in _PUBLISHERS:
            stored = [payload for payload in log if payload.startswith(name)]
            assert stored == self._noted(name), f"what {name} published was lost, doubled or reordered"
        assert self._noted("watcher") == log
        latest = {payload.split()[0]: payload for payload in log}
        assert set(latest.values()) <= set(self._noted("worker")) <= set(log)
        counts = self.counts()
        assert counts["acked"] + counts["replaced"] == len(log)

    def summary(self):
        return f"{self._count:,} by released clients"

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        self._count = len(self._noted("cursor"))
        self._scratch.cleanup()

    def _noted(self, name):
        return (self._folder / name).read_text().splitlines()

    def _finish(self):
        self.target.finishing.wait()
        (self._folder / "finish").touch()
        while not (self.target.closed.wait(0.01) or (self._folder / "finished").exists()):
            pass

    def _follow(self):
        """Count a step whenever every client has got further."""
        sizes = dict.fromkeys((*_PUBLISHERS, *_READERS), 0)
        while not self.target.closed.wait(0.01):
            ended = [process.args for process in self._processes if process.poll() is not None]
            assert not ended or self.target.closed.is_set(), f"a released program has ended: {ended}"
            now = {name: (self._folder / name).stat().st_size for name in sizes}
            if all(now[name] > sizes[name] for name in sizes):
                sizes = now
                self.steps += 1
